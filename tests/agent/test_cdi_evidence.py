"""What the agent can tell of a container runtime's support for CDI."""

import pytest

from reslice.agent.dra.evidence import CONTAINERD_CONFIG, has_cdi
from reslice.agent.hardware.driver_root import Root

SECTION = 'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\n'
ON, OFF = f"{SECTION}enable_cdi = true", f"{SECTION}enable_cdi = false"
IMPORTS = 'imports = ["/etc/containerd/conf.d/*.toml"]\n'


@pytest.mark.parametrize(
    ("runtime", "config", "expected"),
    [
        ("containerd://1.6.20", ON, False),
        ("containerd://1.7.24", ON, True),
        ("containerd://1.7.24", SECTION, False),
        ("containerd://1.7.24", IMPORTS + SECTION, None),
        ("containerd://1.7.24", "not = = toml", None),
        ("containerd://1.7.24", None, None),
        ("containerd://1.7.23-k3s2", SECTION, None),
        ("containerd://2.0.4", None, True),
        ("containerd://2.0.4", OFF, False),
        ("cri-o://1.33.0", OFF, True),
        ("docker://27.1.0", None, None),
        ("", None, None),
    ],
)
def test_it_goes_by_the_release_and_its_configuration(runtime, config, expected, tmp_path):
    if config is not None:
        file = tmp_path / CONTAINERD_CONFIG.lstrip("/")
        file.parent.mkdir(parents=True)
        file.write_text(config)
    assert has_cdi(runtime, Root(tmp_path)) is expected
