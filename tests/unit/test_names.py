import pytest

from dbgext.support.demangle import short_name


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("run_operator(char const*, void (*)(float&), int)", "run_operator"),
        ("void phi::SignKernel<float, phi::CPUContext>(phi::CPUContext const&)", "phi::SignKernel"),
        ("(anonymous namespace)::Layer::operator()(int) const", "Layer::operator()"),
        ("::divide(float, float)", "divide"),
        ("engine::matmul::h0123456789abcdef", "engine::matmul"),
        ("_ZN2at8internal6invokeIZNS_12_GLOBAL__N_17softmaxIfEE?", "at::internal::invoke::softmax"),
    ],
)
def test_short_names(function, name):
    assert short_name(function) == name
