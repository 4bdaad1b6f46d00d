"""Sets torch up for the engine's thread, once something has imported it. The native backend never does."""

import contextlib
import sys
import threading


class TorchThread(contextlib.ExitStack):
    def __init__(self, threads: int) -> None:
        super().__init__()
        self._threads, self._is_set_up = threads, False

    def set_up_if_imported(self) -> None:
        if self._is_set_up or "torch" not in sys.modules:
            return
        import torch

        default = torch.get_num_threads()  # torch applies the process's default at a thread's first call
        torch.set_num_threads(self._threads)
        # This thread keeps the count that it set. Another one restores the default for all the rest.
        (restorer := threading.Thread(target=torch.set_num_threads, args=(default,))).start()
        restorer.join()
        self.enter_context(torch.inference_mode())
        self._is_set_up = True
