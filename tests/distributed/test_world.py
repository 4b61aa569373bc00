import torch


def test_sum(ranks):
    def work(world):
        return world.all_reduce(torch.ones(2)).tolist(), world.all_gather_object(world.rank), world.backend

    assert [r[:2] for r in ranks(2).run(work)] == [([2, 2], [0, 1])] * 2
