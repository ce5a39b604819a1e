import pytest
from hypothesis import given, settings

from phases import Chain, InvalidInputError, StaticTree
from phases.fuzz import strategies
from phases.host.shapes import MAX_DRAFT_TOKENS, ROOT, accepted_path, lineage, tree_mask

TREE = StaticTree([[0, 1], [1], [0], [1, 0], [0, 0], [0]])


def test_a_tree_is_sorted_by_level_without_repeats():
    assert TREE.paths == ((0,), (1,), (0, 0), (0, 1), (1, 0))
    assert TREE.parents == (ROOT, ROOT, 0, 0, 1)
    assert TREE.depths == (1, 1, 2, 2, 2)
    assert TREE.frontiers == ((0, 1),)


def test_depth_and_node_count_are_equal_only_for_a_chain():
    assert (TREE.max_draft_len, TREE.max_total_draft_tokens, TREE.is_chain) == (2, 5, False)
    assert (Chain(3).max_draft_len, Chain(3).max_total_draft_tokens, Chain(3).is_chain) == (3, 3, True)
    assert Chain(3).frontiers == ((0,), (1,))


def test_a_row_of_the_mask_sees_itself_and_its_ancestors():
    rows = ["".join("x" if seen else "." for seen in row) for row in tree_mask(TREE.parents)]
    assert rows == ["x.....", "xx....", "x.x...", "xx.x..", "xx..x.", "x.x..x"]


@pytest.mark.parametrize(
    ("tokens", "picks", "path"),
    [
        ([5, 6, 7, 8, 9], [0, 7, 9, 0, 0, 0], ()),
        ([5, 6, 7, 8, 9], [5, 8, 9, 0, 0, 0], (0, 3)),
        ([5, 6, 7, 8, 9], [6, 7, 7, 0, 0, 0], (1,)),
        ([5, 5, 7, 8, 9], [5, 9, 9, 0, 0, 0], (1, 4)),
    ],
    ids=["rejected", "second child", "a cousin does not count", "the deeper of equal siblings"],
)
def test_the_accepted_path(tokens, picks, path):
    assert accepted_path(TREE.parents, tokens, picks) == path


@settings(max_examples=40, derandomize=True, deadline=None)
@given(strategies.shapes())
def test_the_first_nodes_of_a_shape_are_a_tree(shape):
    for nodes in range(1, shape.max_total_draft_tokens + 1):
        cut = shape.first(nodes)
        assert cut.parents == shape.parents[:nodes]
        assert cut.depths == tuple(len(lineage(cut.parents, node)) for node in range(nodes))


@pytest.mark.parametrize(
    ("build", "argument", "message"),
    [
        (Chain, 0, "chain's length"),
        (Chain, True, "chain's length"),
        (Chain, MAX_DRAFT_TOKENS + 1, "chain's length"),
        (StaticTree, [], "non-empty list"),
        (StaticTree, [0, 1], "a path is a list"),
        (StaticTree, [[-1]], "a rank"),
        (StaticTree, [[0], [1, 0]], r"not its parent \[1\]"),
        (StaticTree, [[0], *([0, rank] for rank in range(MAX_DRAFT_TOKENS))], "65 nodes"),
    ],
)
def test_bad_shapes_are_refused(build, argument, message):
    with pytest.raises(InvalidInputError, match=message):
        build(argument)
