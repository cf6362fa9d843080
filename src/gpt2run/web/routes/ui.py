"""The pages, and their files in page/, which need no build step and ask nothing of other sites."""

import re
from dataclasses import dataclass

from flask import Response, redirect, request, send_from_directory
from werkzeug.wrappers import Response as AnyResponse

from gpt2run.client.errors import ApiError
from gpt2run.client.links import Links
from gpt2run.client.served_models import ServedModel, ServedModels
from gpt2run.client.sites import Sites
from gpt2run.engine.types import Refused
from gpt2run.text.page_files import image_type
from gpt2run.web.accent import style_sheet
from gpt2run.web.http import request_log
from gpt2run.web.rendering import FILES, POLICY, Site, render
from gpt2run.web.routes.items import asked_model, page_of

_SCRIPTS = sorted(file.name for file in FILES.glob("*.js"))


@dataclass(frozen=True)
class Pages:
    models: ServedModels
    sites: Sites
    links: Links
    # A browser asks for a page without a key, so a private server tells nothing of its site.
    is_private: bool

    def main(self) -> AnyResponse:
        if request.path == "/ui/":
            return redirect("../ui")
        try:
            site = Site() if self.is_private else self._site(asked_model(self.models))
        except Refused:  # The page's script asks again, and says what is wrong.
            site = Site()
        return render("main", site, scripts=_SCRIPTS)

    def item(self, token: str = "") -> Response:
        record = request_log.current()
        if not (item := self.links.open(token)):
            record.outcome = "not_found"
            return render("message", self._site(self.models.get()), 404, kind="broken")
        record.details["item"] = item.id
        home = self.sites.home_of(item)
        if self.sites.has_taken_back(item, home):
            record.outcome = "not_found"
            return render("message", self._site(home), 410, kind="withdrawn")
        return render("item", self._site(home), item=item)

    def gallery(self) -> Response:
        model = self._public_model()
        gallery = self.sites.gallery(model.card.name, model.template)
        found, wanted = page_of(gallery, self.links), gallery.filters(request.args)
        return render("gallery", self._site(model), wanted=wanted, **found._asdict())

    def image(self) -> Response:
        data = self.sites.image(self._public_model())
        return Response(data, mimetype=image_type(data), headers={"Cache-Control": "max-age=3600"})

    def _public_model(self) -> ServedModel:
        if self.is_private:
            raise ApiError("a server with keys has no public pages of items", code="not_found")
        return asked_model(self.models)

    def _site(self, model: ServedModel) -> Site:
        if self.is_private:
            return Site()
        return Site.of(model, is_default=model.card.name == self.models.get().card.name)


def file(name: str) -> Response:
    if accent := re.fullmatch(r"accent-([0-9a-f]{6})\.css", name):
        return Response(style_sheet(accent[1]), mimetype="text/css")
    response = send_from_directory(FILES, name, max_age=0)
    response.direct_passthrough = False  # or the reply's closing would go unrecorded
    response.headers["Content-Security-Policy"] = POLICY
    return response
