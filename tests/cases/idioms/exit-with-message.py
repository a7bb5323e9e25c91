#!/usr/bin/python3
# Prints: saved at exit
# Status: 1
import atexit
import sys
from pathlib import Path

atexit.register(print, "saved at exit")
atexit.register(Path("checkpoint").write_text, "step 7")
sys.exit("the loss is not a number")
