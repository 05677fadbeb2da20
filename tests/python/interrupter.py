import dis
import sys


class Interrupter:
    """Raises before each bytecode of the loader, as a handler could: once at each, after `countdown` of them."""

    def __init__(self, kind, countdown=0, spared=()):
        self.spared = spared  # the ends of modules' names
        self.kind, self.countdown, self.raised_at = kind, countdown, set()

    def trace(self, frame, event, _):
        code = frame.f_code
        # Python may be closing a generator, and runs no handler then.
        if not frame.f_globals["__name__"].startswith("cuev.torch") or code.co_name == "<genexpr>":
            return None
        if frame.f_globals["__name__"].endswith(self.spared):
            return None
        frame.f_trace_opcodes = True
        # Nor does it once `__next__` has the batch, or as it enters an `except` block.
        is_returning = code.co_name == "__next__" and "batch" in frame.f_locals
        is_handling = sys.exc_info()[0] or dis.opname[code.co_code[frame.f_lasti]] == "PUSH_EXC_INFO"
        if event == "opcode" and not is_returning and not is_handling:
            self.countdown -= 1
            if self.countdown < 0 and (code, frame.f_lasti) not in self.raised_at:
                self.raised_at.add((code, frame.f_lasti))
                raise self.kind
        return self.trace

    def call(self, function, *arguments):
        sys.settrace(self.trace)
        try:
            return function(*arguments)
        finally:
            sys.settrace(None)
