"""sites.json: what the sites of a deployed run have reported. With it, the run resumes although a site is down."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from fedshift.common.errors import UserError
from fedshift.common.protocol.site_messages import SiteReport
from fedshift.common.storage.files import read_json, write_json
from fedshift.common.storage.formats import ENROLMENT


class Enrolment(BaseModel):
    run: str
    earlier_run: str | None
    reports: dict[str, SiteReport]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, ENROLMENT))
        except ValidationError as error:
            raise UserError(f"{path} is damaged: {error}") from error

    def write(self, path: Path) -> None:
        write_json(path, ENROLMENT, self.model_dump())
