"""Runs programs for `sandbox.py`, as a script in a process of its own. It imports nothing of xnnquant."""

import os
import pickle


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the runtime prints must not mix with the replies
    from executorch.runtime import Runtime  # noqa: I001  (the kernels need the runtime loaded first)
    import executorch.kernels.quantized  # noqa: F401

    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        program, method_name, samples = pickle.load(requests)
        reply: object
        try:
            # Each sample starts from the program's initial state.
            reply = [Runtime.get().load_program(program).load_method(method_name).execute(one) for one in samples]
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        del program, samples
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
