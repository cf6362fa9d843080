"""Leads a person who opens the server's address to the page. Programs still get JSON."""

import re

from flask import Response, redirect, request
from werkzeug.wrappers import Response as AnyResponse

from gpt2run.client.served_models import ServedModels

PAGE = "ui"  # relative, so that it works below any prefix
_TRACKING = re.compile(r"utm_\w+|\w+clid|igshid|mc_[ce]id|ref")  # Sites add these to a shared link.
# Chat apps and search engines name themselves so when they fetch a preview.
_FETCHERS = re.compile(
    r"facebookexternalhit|Facebot|meta-externalagent|Twitterbot|Slackbot|Discordbot|TelegramBot"
    r"|WhatsApp|LinkedInBot|Mastodon|Misskey|Pleroma|Cardyb|SkypeUriPreview|MicrosoftPreview"
    r"|redditbot|Pinterest|Synapse|Iframely|Embedly|Viber|Snapchat|kakaotalk-scrap|vkShare"
    r"|Mattermost-Bot|ZulipURLPreview|Googlebot|Google-PageRenderer|bingbot|Applebot|DuckDuckBot"
)


def redirect_a_browser(models: ServedModels) -> AnyResponse | None:
    """It needs no key. `Accept` is not enough, since some programs send `text/html` for JSON."""
    is_bare = request.path == "/" and all(map(_TRACKING.fullmatch, request.args))
    if not (is_bare and request.method in ("GET", "HEAD")):
        return None
    headers, agent = request.headers, request.headers.get("User-Agent", "")
    if mode := headers.get("Sec-Fetch-Mode"):
        navigates = mode == "navigate"
    else:  # Over plain HTTP, browsers send only this.
        navigates = "Upgrade-Insecure-Requests" in headers
    reads_pages = agent.startswith("Mozilla/") and "text/html" in headers.get("Accept", "")
    wants_a_preview = _FETCHERS.search(agent) or (reads_pages and not mode)
    return redirect(PAGE) if navigates or (wants_a_preview and models.get().template) else None


def link_to_the_page(response: Response) -> Response:
    if request.path in ("/", "/generate") and "text/html" in request.headers.get("Accept", ""):
        response.headers["Link"] = f'<{PAGE}>; rel="alternate"; type="text/html"'
    return response
