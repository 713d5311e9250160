"""Stand-ins for packages that go round the simulator."""

import pytest


@pytest.mark.parametrize(("ending", "status"), [("", "skip"), ("raise RuntimeError('Unknown backend gpu')", "warn")])
def test_jax_is_named_as_not_simulated(simulate, tmp_path, ending, status):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/xla_cuda13.py").touch()
    _, (verdict, left_out) = simulate(f"import jax_plugins.xla_cuda13\n{ending}")
    assert verdict.status == status
    assert "JAX's GPU backend" in left_out.message


def test_an_exception_is_reported_when_the_programs_own_hook_exits(simulate):
    _, (verdict,) = simulate("sys.excepthook = lambda *_: sys.exit(1)\nraise ValueError('types differ')")
    assert verdict.status == "fail"
    assert "ValueError: types differ" in verdict.message


def test_thrusts_invalid_device_is_put_down_to_its_static_runtime(simulate):
    source = """
        cuda.cuGetExportTable(byref(c_void_p()), None)
        raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    """
    _, (verdict, _) = simulate(source)
    assert verdict.status == "warn"
    assert "The cause may be a statically linked CUDA runtime" in verdict.message
