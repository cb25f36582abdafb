"""An Optuna study whose trials run in jobs, and are pruned while they run.

    pip install optuna
    python examples/optuna_study.py [TRIALS]

Kill it whenever you like, and start it again. Optuna keeps its trials in study.log, the run keeps
their results, and those that were running go on meanwhile.
"""

import math
import sys
from concurrent.futures import FIRST_COMPLETED, wait
from time import sleep

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

import hpcdispatch as hd

AT_ONCE, EPOCHS = 4, 30


def train(rate):
    """It stands for a training, whose loss ends lowest with a rate of 0.01."""
    for epoch in range(hd.restore(0), EPOCHS):
        sleep(0.2)
        loss = (math.log10(rate) + 2) ** 2 + 1 / (epoch + 1)
        hd.current_task().report(epoch=epoch, loss=loss)
        hd.checkpoint(epoch, every="1m")
    return loss


def submit(d, trial):
    # With a key, the same trial is the same task when the script starts again.
    rate = trial.suggest_float("rate", 1e-5, 1, log=True)
    return d.options(key=f"trial {trial.number}").submit(train, rate)


def has_ended(d, study, trial, future):
    """Tell the study how the trial stands, and stop it if the pruner says so."""
    if future.done():
        if hd.Run("study").results(task=future, status=["waiting", "running"]):
            future.result()  # The run has stopped, and this raises the reason.
        if future.cancelled() or future.exception():
            study.tell(trial, state=TrialState.FAIL)
        else:
            study.tell(trial, future.result())
        return True
    progress = future.progress
    if progress and progress["epoch"] not in study.trials[trial.number].intermediate_values:
        trial.report(progress["loss"], progress["epoch"])
        if trial.should_prune():
            d.cancel(future)  # First, so that a kill here leaves no task that nobody watches.
            study.tell(trial, state=TrialState.PRUNED)
            return True
    return False


def main(trials=20):
    # A journal file, since a database's locks do not work on every shared file system.
    storage = JournalStorage(JournalFileBackend("study.log"))
    pruner = optuna.pruners.ThresholdPruner(upper=2, n_warmup_steps=3)
    study = optuna.create_study(
        study_name="rates", storage=storage, pruner=pruner, load_if_exists=True
    )
    study_id = storage.get_study_id_from_name("rates")
    unfinished = [
        optuna.Trial(study, storage.get_trial_id_from_study_id_trial_number(study_id, each.number))
        for each in study.get_trials(states=[TrialState.RUNNING])
    ]
    with hd.Dispatcher("study") as d:
        running = {trial: submit(d, trial) for trial in unfinished}
        while running or len(study.trials) < trials:
            while len(running) < AT_ONCE and len(study.trials) < trials:
                trial = study.ask()
                running[trial] = submit(d, trial)
            wait(running.values(), timeout=0.5, return_when=FIRST_COMPLETED)
            running = {t: f for t, f in running.items() if not has_ended(d, study, t, f)}
    pruned = study.get_trials(states=[TrialState.PRUNED])
    print(f"{len(pruned)} of {len(study.trials)} trials were pruned.")
    if study.get_trials(states=[TrialState.COMPLETE]):
        print(f"The best rate is {study.best_params['rate']:.2g}, with {study.best_value:.3g}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
