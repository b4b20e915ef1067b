import pytest
import torch

from kvtui.backends import elementwise


@pytest.mark.parametrize(("name", "arity"), [("sigmoid", 1), ("logaddexp", 2)])
def test_it_is_right_and_rounds_an_element_the_same_anywhere(name, arity):
    edges = torch.tensor([-torch.inf, -200, 0, 200, torch.inf, torch.nan])
    drawn = 3 * torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    given, function = torch.cat([drawn, torch.cartesian_prod(edges, edges).T], 1)[:arity], getattr(elementwise, name)
    whole = function(*given)
    torch.testing.assert_close(whole, getattr(torch, name)(*given.double()).float(), equal_nan=True)
    in_parts = torch.cat([function(*part) for part in given.split(4, 1)])
    torch.testing.assert_close(in_parts, whole, atol=0, rtol=0, equal_nan=True)
