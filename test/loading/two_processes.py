"""What the tests of the wheels share."""

import multiprocessing


def run_sides(side, *arguments):
    """Calls side(pipe, 0, ...) here, and side(pipe, 1, ...) in a new process. Both must succeed."""
    near, far = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    other = spawn.Process(target=side, args=(far, 1, *arguments), daemon=True)
    other.start()
    far.close()
    side(near, 0, *arguments)
    other.join()
    assert other.exitcode == 0, other.exitcode


def run_transfer(agent, transfer):
    """Starts a transfer of NIXL's, and returns its last state."""
    state = agent.transfer(transfer)
    while state == "PROC":
        state = agent.check_xfer_state(transfer)
    return state
