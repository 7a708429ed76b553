"""The lock that keeps a second agent off the node."""

import asyncio

import pytest

from reslice.agent.state.locks import StateLock


def test_a_waiting_agent_gets_the_lock_once_it_is_released(tmp_path):
    async def hand_over():
        waiting = asyncio.create_task(second.wait())
        with pytest.raises(OSError, match="another agent is using"):
            second.take()
        first.release()
        await waiting

    first, second = StateLock(tmp_path), StateLock(tmp_path)
    first.take()
    asyncio.run(hand_over())
    with pytest.raises(OSError, match="another agent is using"):
        first.take()


def test_deleting_the_state_directory_lets_no_second_agent_in(tmp_path):
    state = tmp_path / "state"
    StateLock(state, tmp_path).take()
    state.rmdir()

    with pytest.raises(OSError, match="another agent is using"):
        StateLock(state, tmp_path).take()
