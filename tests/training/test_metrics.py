from contextlib import closing

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from snugfit.training.metrics import Metrics
from snugfit.training.run_folder import RunFolder


def test_a_run_resumed_at_once_on_another_host_keeps_its_curve(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    for host, resumed_step, steps in (("z", 0, [1, 2, 3]), ("a", 2, [3, 4])):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        with closing(Metrics(folder, resumed_step)) as metrics:
            for step in steps:
                metrics.record(step, {"loss": 1.0})
    events = EventAccumulator(str(folder.events)).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
