import pytest

from tests.graphs import apply, assert_same_outputs, model, op_types
from tests.judging import judge

# The equation, the input's shape, the weight's, and the result's rank.
CASES = [
    ("abc,cde->abde", "N,6,8", (8, 4, 5), 4),
    ("abde,dec->abc", "N,6,4,5", (4, 5, 8), 3),
    ("bnd,hkd->bhnk", "N,6,8", (4, 5, 8), 4),
    ("bchw, oc -> bohw", "N,8,3,3", (5, 8), 4),
    ("bthd,hde->bthe", "N,6,4,5", (4, 5, 3), 4),
    ("bhd,hde->bhe", "N,4,5", (4, 5, 3), 3),
    ("bhd,hd->bh", "N,4,5", (4, 5), 2),
    ("bd,bde->be", "4,5", (4, 5, 3), 2),
    ("...i,ji->...j", "N,6,8", (5, 8), 3),
    ("b...i,...ij->b...j", "N,4,5", (4, 5, 3), 3),
    ("ij,jk", "N,8", (8, 5), 2),
    ("bti,ijk->bj", "N,6,8", (8, 5, 3), 2),
    ("bi,iij->bj", "N,8", (8, 8, 3), 2),
]


def einsum(equation, shape, weight, dims, operands="x, w"):
    free = ",".join("ABCD"[:dims])
    return model(
        f'g (float[{shape}] x) => (float[{free}] y) {{ y = Einsum<equation="{equation}">({operands}) }}', w=weight
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_becomes_a_matmul(case):
    after = apply([], before := einsum(*case))
    assert "MatMul" in op_types(after)
    assert "Einsum" not in op_types(after)
    assert_same_outputs(before, after)


def test_the_weight_may_come_first():
    judge(einsum("oc,bct->bot", "N,8,6", (5, 8), 3, "w, x"), 1)


def test_a_bilinear_form_keeps_the_product_of_its_activations():
    before = einsum("bi,oij,bj->bo", "N,8", (5, 8, 8), 2, "x, w, x")
    assert op_types(judge(before, 1).model).count("Einsum") == 1


@pytest.mark.parametrize(
    "case", [("bi,i->bi", "N,8", 8, 2), ("bii,ij->bj", "N,8,8", (8, 3), 2), ("bi,ij->bj", "N,8", (1, 3), 2)]
)
def test_what_is_no_plain_product_stays(case):
    assert op_types(apply([], einsum(*case))) == ["Einsum"]
