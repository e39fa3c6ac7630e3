"""What asyncio's and trio's tasks have in common."""

import types

from leakguard._core.kind import Details
from leakguard._cpython import names, stacks
from leakguard._cpython.places import Place


def describe_coroutine(coroutine: object, target: names.Target, name: str) -> Details:
    frames = stacks.of_coroutine(coroutine)
    frames = stacks.from_entry(frames, target.function) or frames
    stack = [Place.of(frame) for frame in frames]
    if not stack and type(coroutine) is types.CoroutineType:  # the collector has closed it
        stack = [Place(coroutine.cr_code, 0, names.module_of_file(coroutine.cr_code.co_filename))]
    return Details(target, name, stack, stacks.library_call(frames), stacks.stop_method(target, frames))
