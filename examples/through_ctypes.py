"""The C library from Python, as a binding for another language would use it. It joins the running interpreter.

python through_ctypes.py "$(edgerun config --library)" model.edgerun inputs.npz > outputs.bin
"""

import ctypes
import os
import sys

import numpy as np

from edgerun.capi.abi import Frame, Info  # the header's structs


def main(library_path: str, bundle: str, inputs_path: str) -> None:
    library = ctypes.CDLL(library_path)
    library.edgerun_last_error.restype = ctypes.c_char_p
    library.edgerun_close.restype = None
    for function in (library.edgerun_set_input, library.edgerun_get_output):
        function.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)

    def check(status: int) -> None:
        if status:
            sys.exit(f"error: {library.edgerun_last_error().decode()}")

    runtime, frame, info = ctypes.c_void_p(), Frame(), ctypes.POINTER(Info)()
    check(library.edgerun_open(os.fsencode(bundle), None, ctypes.byref(runtime)))
    try:
        for name, array in np.load(inputs_path).items():
            check(library.edgerun_set_input(runtime, name.encode(), array.tobytes(), array.nbytes))
        check(library.edgerun_run(runtime, ctypes.byref(frame)))
        check(library.edgerun_get_info(runtime, ctypes.byref(info)))
        print(f"{frame.latency_ms:.2f} ms on {info[0].device.decode()}", file=sys.stderr)
        for output in info[0].outputs[: info[0].output_count]:
            array = np.empty(output.shape[: output.rank], output.dtype.decode())
            check(library.edgerun_get_output(runtime, output.name, array.ctypes.data, array.nbytes))
            sys.stdout.buffer.write(array.tobytes())
    finally:
        library.edgerun_close(runtime)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
