#!/usr/bin/python3
# Prints: forkserver 285
import multiprocessing


def square(number):
    return number * number


if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(method, sum(pool.map(square, range(10))), flush=True)
