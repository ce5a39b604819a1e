"""The prefix cache records which full pages hold the KV of which tokens."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import attrs


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], pages: int, page_size: int, lookahead: int, salt: str | None
) -> None:
    """Give `keys` one key for each of the first `pages` pages.

    A key covers the salt and every token that the page's KV depends on: all before it, its own, and
    `lookahead` more. The hash is a strong one, as prompts may be hostile.
    """
    for index in range(len(keys), pages):
        own = tokens[index * page_size : (index + 1) * page_size + lookahead]
        covered = ascii((keys[-1] if keys else salt, list(own)))
        keys.append(hashlib.blake2b(covered.encode(), digest_size=16).digest())


@attrs.define
class PrefixCache:
    pages: dict[bytes, int] = attrs.field(factory=dict)
    keys: dict[int, bytes] = attrs.field(factory=dict)
    drafted: set[int] = attrs.field(factory=set)  # These pages hold the drafter's KV too.
    # No request holds these pages. The least recently used comes first.
    idle: OrderedDict[int, None] = attrs.field(factory=OrderedDict)

    def match(self, keys: Sequence[bytes], *, drafted: bool) -> list[int]:
        """Return the pages of as many leading keys as are known. With `drafted`, they need drafter KV."""
        found: list[int] = []
        for key in keys:
            page = self.pages.get(key)
            if page is None or (drafted and page not in self.drafted):
                break
            found.append(page)
        return found

    def forget(self, page: int) -> None:
        del self.pages[self.keys.pop(page)]
        self.drafted.discard(page)
        self.idle.pop(page, None)
