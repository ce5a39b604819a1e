from executor.backends.batch import Batch


def logits_of(backend, checkpoint, ids):
    """[len(ids), vocab], from one forward."""
    model = backend.load(checkpoint.description, checkpoint.open_weights())
    pages = tuple(range(1, 2 + len(ids) // 16))
    model.allocate(1 + len(pages), 16, len(ids), state_slots=2)
    batch = Batch("EXTEND", (len(ids),), (len(ids),), (pages,), state_slots=(1,))
    model.plan(batch)
    return model.run(batch, backend.upload(ids))[0]
