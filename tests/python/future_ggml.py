"""Makes the running ggml's CPU back end do what a later release might, before the plugin sees it.

The numbers are places in the structs of llama-cpp-python 0.3.38, in words.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_void_p

DATA_OF_TENSOR = 31
ALLOC_BUFFER, GET_TENSOR_N = 1, 12
INIT_BACKEND, GET_TENSOR_ASYNC = 5, 4
callbacks = []


def words(address):
    return ctypes.cast(address, POINTER(c_void_p))


def address_of(callback):
    callbacks.append(callback)
    return ctypes.cast(callback, c_void_p).value


def fill_in_whatever_it_makes(maker, word, slot, function):
    """The function at that `word` of a struct then sets a `slot` of each thing that it returns."""
    signature = CFUNCTYPE(c_void_p, c_void_p, c_void_p)
    stock = signature(words(maker)[word])

    def make(*arguments):
        made = stock(*arguments)
        words(made)[slot] = function
        return made

    words(maker)[word] = address_of(signature(make))


@CFUNCTYPE(None, c_void_p, *[POINTER(c_size_t)] * 4, c_size_t)
def read_memory(_, tensors, outs, offsets, sizes, count):
    for i in range(count):
        ctypes.memmove(outs[i], words(tensors[i])[DATA_OF_TENSOR] + offsets[i], sizes[i])


def batched_reads(library):
    library.ggml_backend_cpu_buffer_type.restype = c_void_p
    kind = library.ggml_backend_cpu_buffer_type()
    fill_in_whatever_it_makes(kind, ALLOC_BUFFER, GET_TENSOR_N, address_of(read_memory))


def reads_by_the_back_end(library):
    @CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_size_t, c_size_t)
    def read(_, tensor, out, offset, size):
        ctypes.memmove(out, words(tensor)[DATA_OF_TENSOR] + offset, size)

    library.ggml_backend_dev_by_type.restype = c_void_p
    device = library.ggml_backend_dev_by_type(0)
    fill_in_whatever_it_makes(device, INIT_BACKEND, GET_TENSOR_ASYNC, address_of(read))
