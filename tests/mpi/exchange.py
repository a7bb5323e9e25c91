"""Each rank reads every rank's key through Slurm's own PMI-2 client, which MPICH's builds leave out."""

import ctypes
import sys

library = ctypes.CDLL(sys.argv[1])


def call(name, *arguments):
    assert getattr(library, f"PMI2_{name}")(*arguments) == 0, name


spawned, size, rank, application, number = (ctypes.c_int() for _ in range(5))
text = ctypes.create_string_buffer(1024)
call("Init", *map(ctypes.byref, (spawned, size, rank, application)))
call("Info_GetJobAttr", b"PMI_process_mapping", text, 1024, ctypes.byref(number))
assert text.value.startswith(b"(vector,")
call("Info_PutNodeAttr", b"near-%d" % rank.value, b"yes")
call("Info_GetNodeAttr", b"near-%d" % rank.value, text, 1024, ctypes.byref(number), 1)
assert text.value == b"yes"
call("KVS_Put", b"key-%d" % rank.value, b"%d" % rank.value)
call("KVS_Fence")
total = 0
for other in range(size.value):
    call("KVS_Get", None, -1, b"key-%d" % other, text, 1024, ctypes.byref(number))
    total += int(text.value)
call("Finalize")
if rank.value == 0:
    print(f"size {size.value}, sum {total}")
