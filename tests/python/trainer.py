"""Launches the router as trainers do, and stops it when it is signalled.

Usage: trainer.py fork|spawn|thread FLAGS...

SIGUSR1 has it terminate the router's process, and SIGUSR2 kill it. With a thread, either ends the
trainer itself. The workers' key comes from the variable WORKER_KEY.
"""

import multiprocessing
import os
import signal
import sys
import threading

from vllm_router.launch_router import launch_router, parse_router_args


def main() -> None:
    how = sys.argv[1]
    args = parse_router_args(sys.argv[2:])
    args.api_key = os.environ["WORKER_KEY"]
    print(f"launching with {args}", flush=True)
    orders = {signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, orders)
    if how == "thread":
        threading.Thread(target=launch_router, args=(args,), daemon=True).start()
        signal.sigwait(orders)
        return

    multiprocessing.set_start_method(how)
    router = multiprocessing.Process(target=launch_router, args=(args,), daemon=True)
    router.start()
    if signal.sigwait(orders) == signal.SIGUSR1:
        router.terminate()
        router.join(timeout=0.1)
        print(f"alive after a short wait: {router.is_alive()}", flush=True)
    else:
        router.kill()
    router.join()
    print(f"exit code: {router.exitcode}", flush=True)


if __name__ == "__main__":
    main()
