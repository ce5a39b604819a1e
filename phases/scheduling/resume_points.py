"""A recurrent or windowed model resumes only where its state, or its window, is still in the cache.

Both are large, so they are kept at a few page boundaries, where later requests are likely to resume.
"""

import attrs

from phases.host.config import Config
from phases.requests import Request


@attrs.frozen
class ResumePoints:
    config: Config

    def before(self, length: int) -> int:
        """Count the pages of a text that its next turn repeats, whatever the template does to its end."""
        return max(0, length - self.config.resume_margin) // self.config.page_size

    def junction(self, resumed: int, matched: int) -> int:
        """A request that computes many cached pages again has found a shared prefix with no resume point."""
        return matched if (matched - resumed) * self.config.page_size > self.config.save_interval else resumed

    def kept(self, request: Request) -> tuple[int, int]:
        """Return, in pages, the end of a shared prefix and the point for a turn that rewrites the reply."""
        return request.junction, self.before(request.prompt_len)

    def next_save(self, request: Request, position: int) -> int | None:
        """Return the first position from this one on at which a state is saved.

        Nobody knows where a reply will end, so it saves at intervals. Only the latest of those matters.
        """
        config, position = self.config, max(1, position)
        if not (config.prefix_cache and config.saved_states):
            return None
        interval = -(-config.save_interval // config.page_size) * config.page_size
        in_reply = max(position, request.prompt_len, len(request.tokens) - interval)
        kept = (pages * config.page_size for pages in self.kept(request))
        return min([-(-in_reply // interval) * interval, *(point for point in kept if point >= position)])
