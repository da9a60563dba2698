"""Seeded corrupt calls of one scene. A call depends on its seed alone."""

import random

from harness import damage
from harness.scenes.base import assert_same
from harness.stage import same_bits, stage_for
from pagewarp import Status


class Trial:
    """Making one runs and checks the clean call."""

    def __init__(self, target, scene):
        self._scene, self._stage = scene, stage_for(target, scene)
        self._bind = lambda: scene.bind(self._stage.on, target.device)
        self._call = self._bind()
        self._has_workspace = self._stage.on["workspace"] is not None
        self._call.enqueue()
        self._clean, status = self._results(scene.inputs)
        scene.check(scene.inputs, self._clean, self._clean).assert_match(status)
        assert status == Status.OK

    def run(self, seed):
        """Returns the call's status."""
        rng, ways = random.Random(seed), [self._plain] * 6
        if self._call.plan is not None:
            ways += [self._with_an_old_schedule] * 2
        if self._has_workspace:
            self._stage.overwrite_workspace(damage.pattern(rng))
            ways += [self._after_another_call]
        if self._has_workspace and self._call.plan is not None:
            ways += [self._with_the_schedule_lost]
        return rng.choice(ways)(rng)

    def assert_recovers(self):
        """The clean call still gives its first bits."""
        self._load(self._scene.inputs)
        self._call.enqueue()
        got, status = self._results(self._scene.inputs)
        assert status == Status.OK
        for name in self._scene.outputs:
            assert_same(got[name], self._clean[name], name)

    def _plain(self, rng):
        data = self._load(self._scene.corrupt(rng))
        self._call.enqueue()
        return self._check(data, data)

    def _after_another_call(self, rng):
        self._plain(rng)
        return self._plain(rng)

    def _with_an_old_schedule(self, rng):
        """A run keeps to the lengths that were scheduled, whatever their tensors hold by then."""
        old = self._load(self._scene.corrupt(rng))
        self._call.schedule()
        data = self._load(self._scene.corrupt(rng))
        self._call.run()
        return self._check(data, data | {name: old[name] for name in self._scene.scheduled})

    def _with_the_schedule_lost(self, rng):
        """Another plan schedules in the workspace, or it is overwritten from its start."""
        data = self._load(self._scene.corrupt(rng))
        self._call.schedule()
        if rng.random() < 0.4:
            self._bind().schedule()
        else:
            size = self._stage.on["workspace"].shape[0]
            count = min(size, 16 * round(size ** rng.random()))
            self._stage.overwrite_workspace(damage.pattern(rng), count)
        self._call.run()
        got, status = self._results(data)
        assert Status.NOT_SCHEDULED in status
        for name, poison in self._scene.outputs.items():
            assert same_bits(got[name], poison), f"{name} was written with no schedule"
        return status

    def _load(self, data):
        self._stage.load(data | self._scene.outputs)
        return data

    def _results(self, data):
        got = self._stage.read()
        for name, tensor in data.items():
            assert same_bits(got[name], tensor), f"the input {name} changed"
        if self._call.plan is not None:
            return got, self._call.plan.take_status()
        return got, Status(int(got.get("status", 0)))

    def _check(self, data, in_effect):
        got, status = self._results(data)
        self._scene.check(in_effect, got, self._clean).assert_match(status)
        return status
