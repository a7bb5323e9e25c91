#!/bin/bash
# Prints: 0027
umask
touch inherited
mkdir directory
(umask 077 && touch private)
