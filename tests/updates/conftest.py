import pytest

from tests.support.ledgers import Counting


@pytest.fixture(scope="module")
def counting():
    """Its ring is short, so that tickets go round it several times."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("ledger", "tickets"):
            patch.setattr(f"trainer.updates.{module}.RING", 64)
        made = Counting(tickets=200)
        yield made
        made.session.close()
