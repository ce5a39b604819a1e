from tests.phases.diagram.browser import browser, show

__all__ = ["browser", "show"]
