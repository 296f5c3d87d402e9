from threadpoolctl import threadpool_info, threadpool_limits

from relay_gym.commands._shared import workers


def test_numpy_leaves_the_cores_to_tvm_while_a_command_has_workers():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        with workers(None, 1):
            assert threads() == {1}
        assert threads() == {2}
