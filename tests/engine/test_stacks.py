import numpy as np

from tnsim.engine import STACK, Job, bundles, chain, differentiate, map_stacked, members, stack, tensor


def test_jobs_of_mixed_shapes_each_get_their_own_result():
    random = np.random.default_rng(0)
    arrays = {n: (random.normal(size=(rows, 3)), random.normal(size=(3, 2))) for n, rows in enumerate([2, 4, 2, 2, 4])}
    jobs = {n: (tensor(a, "ij"), tensor(b, "jk")) for n, (a, b) in arrays.items()}
    for bytes_each in (1, 2**40):  # whole stacks, and one job at a time
        found = map_stacked(lambda a, b: (chain(a, b), b), jobs, bytes_each, threaded=True)
        assert list(found) == list(jobs)
        for n, (a, b) in arrays.items():
            assert np.allclose(found[n][0].numpy(("i", "k")), a @ b) and np.allclose(found[n][1].numpy(("j", "k")), b)


def test_gradients_pass_through_the_members_that_are_used():
    def value(tensors):
        first, _, last = members(stack(tensors, STACK))
        return chain(first, last).item()

    arrays = np.arange(6.0).reshape(3, 2)
    found, gradients = differentiate(value, [tensor(array, ("i",)) for array in arrays])
    assert found == 5 and np.array_equal([t.numpy() for t in gradients], [arrays[2], [0, 0], arrays[0]])


def test_bundles_join_networks_of_one_form_and_give_each_its_own_names_back():
    random = np.random.default_rng(0)
    forms = [("ab", "bc", 2, 0), ("xy", "yz", 2, 0), ("ab", "cb", 2, 0), ("ab", "bc", 3, 0), ("ab", "bc", 2, 1)]
    forms += [("cb", "ba", 2, 0)]
    jobs = [
        Job([tuple(tensor(random.normal(size=(size, size)), legs) for legs in pair)], (), label)
        for *pair, size, label in forms
    ]
    assert [own.numbers for own in bundles(jobs, 2)] == [[0, 5], [1], [2], [3], [4]]
    together = bundles(jobs, 3)[0]
    assert together.numbers == [0, 1, 5]
    for job, (found,) in zip(together.jobs, together.apart([chain(*together.stacked()[0])])):
        a, b = job.parts[0]
        np.testing.assert_allclose(found.numpy((a.legs[0], b.legs[1])), a.numpy() @ b.numpy())
