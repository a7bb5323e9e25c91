#!/usr/bin/python3
# Prints: leaving the worker to the exit handler
import multiprocessing
import time

multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True).start()
print("leaving the worker to the exit handler")
