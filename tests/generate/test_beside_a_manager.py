"""Other calls beside a running manager work or raise. None waits for ever."""

import concurrent.futures
import threading

import pytest
import torch
from loras import save_lora, save_varied, stock
from test_generate_batch import PROMPTS, assert_equals_alone, settings
from tiny import adapt, base_model

from peft_adafuse import ExpertPool, add_expert, fit_router, from_loras


def finishes(function):
    """On a thread that a failure may leave behind."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(60)


def test_calls_that_need_the_model_to_themselves_beside_an_idle_manager(tmp_path):
    first, second = save_lora(tmp_path / "a", 1), save_lora(tmp_path / "b", 2)
    model = from_loras(base_model(), {"mine": first})
    with model.continuous_batching_context_manager(**settings()) as manager:
        manager.add_request(PROMPTS[3], experts="mine")
        assert_equals_alone(manager.get_result(), stock(first))
        results = finishes(lambda: model.generate_batch(PROMPTS[:1], experts="mine", **settings()))
        assert_equals_alone(*results.values(), stock(first))
        finishes(lambda: add_expert(model, "mine", second, replace=True))
        manager.add_request(PROMPTS[3], experts="mine")
        if (result := manager.get_result()).error is None:
            assert_equals_alone(result, stock(second))
        else:
            assert "Make a new manager" in result.error


def test_a_manager_that_is_never_idle_lets_generate_batch_have_its_slot(tmp_path):
    ExpertPool(base := base_model(), sources := save_varied(tmp_path), max_resident=1)
    with (
        base.continuous_batching_context_manager(**settings()) as manager,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        for length in (3, 8):
            manager.add_request(PROMPTS[0], max_new_tokens=length, experts="sql")
        other = pool.submit(finishes, lambda: base.generate_batch(PROMPTS[:1], experts="upper", **settings()))
        while not other.done():
            assert manager.get_result(timeout=60).error is None
            manager.add_request(PROMPTS[0], max_new_tokens=8, experts="sql")
    assert_equals_alone(*other.result().values(), stock(sources["upper"]))


@pytest.mark.filterwarnings("ignore:Without `tokenizer=`", "ignore:The router can't tell")
def test_fitting_in_a_pause_of_a_busy_manager():
    def run():
        with model.continuous_batching_context_manager(**settings(400)) as manager:
            name = manager.add_request(PROMPTS[0], experts="1", streaming=True)
            manager.get_result()
            with manager.pause(), manager.pause():
                fit_router(model, {str(e): {"input_ids": torch.randint(3, 90, (5, 9))} for e in range(4)})
                with pytest.raises(RuntimeError, match="its own pause"):
                    manager.join()
            manager.cancel_request(name)

    model = adapt(base_model())
    finishes(run)
    assert model.active_peft_config.route_by == "turn"


def test_a_call_in_a_pause_does_not_wait_for_a_paused_requests_slot(tmp_path):
    def run():
        with base.continuous_batching_context_manager(**settings(400)) as manager:
            name = manager.add_request(PROMPTS[0], experts="sql", streaming=True)
            manager.get_result()
            with manager.pause():
                with pytest.raises(RuntimeError, match="End the pause"):
                    pool.generate(torch.tensor(PROMPTS[:1]), experts="upper", max_new_tokens=1)
                with pytest.raises(RuntimeError, match="End the pause"):
                    pool.generate_batch(PROMPTS, experts="upper", **settings())
            manager.cancel_request(name)

    pool = ExpertPool(base := base_model(), save_varied(tmp_path), max_resident=1)
    finishes(run)
