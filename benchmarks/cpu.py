"""Every timing of a step on a CPU that the manual gives, in one run. The machine should be idle."""

from benchmarks import any_optimizer, compact, dgc, harness, muon, soap, step, train_step


def guarded_step():
    step.speed()
    step.training()
    any_optimizer.guard()


def whole_step():
    train_step.speed()
    train_step.call()


def optimizers():
    muon.cpu()
    soap.equations()
    soap.llama_time()
    compact.speed()


def compression():
    dgc.selection()
    dgc.step()


if __name__ == "__main__":
    harness.main(__doc__, [guarded_step, whole_step, optimizers, compression])
