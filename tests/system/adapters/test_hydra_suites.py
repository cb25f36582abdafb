"""Hydra's own suites for a launcher. scripts/check-install runs this file from the wheel too."""

import pytest
from hydra.test_utils import launcher_common_tests as suites

LOCAL = ["hydra.launcher.scheduler=local", "hydra.launcher.cores=1"]


@pytest.fixture
def launcher_name():
    return "hpcdispatch"


class TestLauncher(suites.LauncherTestSuite):
    @pytest.fixture
    def overrides(self):
        return [*LOCAL]


class TestBatches(suites.BatchedSweeperTestSuite):
    @pytest.fixture
    def overrides(self):
        return [*LOCAL, "hydra/sweeper=basic", "hydra.sweeper.max_batch_size=2"]


@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=hpcdispatch", *LOCAL])]
)
class TestIntegration(suites.IntegrationTestSuite):
    pass
