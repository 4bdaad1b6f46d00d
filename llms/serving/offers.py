"""The models that a server offers, and the names by which a request asks for them."""

import functools
from collections.abc import Sequence

import attrs

from configs.errors import InvalidValueError, TabstopError
from configs.lineup import Entry, plain_name
from llms.base import LLM
from llms.serving.cards import Abilities, Card, count_parameters
from llms.store import bento, families
from llms.store.names import public_name
from llms.store.sources import short_name


class Offer:
    """One model, loaded or not. Making one imports the model if the store lacks it."""

    def __init__(self, llm: LLM, entry: Entry | None = None) -> None:
        self.llm, self.entry = llm, entry or Entry()
        self.stored = bento.check(llm.import_model())
        self.name = self.entry.name or public_name(self.stored)
        self.card = Card.read(llm, self.stored)

    @classmethod
    def of(cls, entry: Entry) -> "Offer":
        return cls(LLM.for_model(entry.model, **entry.settings), entry)

    @functools.cached_property
    def abilities(self) -> Abilities:
        """Until the model has been loaded, this reads its tokenizer, so keep it off the event loop."""
        try:
            return Abilities.expected(self.llm, self.stored)
        except (TabstopError, OSError):  # it was removed or damaged, which its own requests will say
            return Abilities(context_length=None, fills_in_the_middle=False, fim_format=None)

    @functools.cached_property
    def parameter_count(self) -> int:
        try:
            return count_parameters(self.stored)
        except (TabstopError, OSError):
            return 0

    @property
    def other_names(self) -> list[str]:
        """Those that nobody chose for it, and that another model may have too."""
        source, tag = public_name(self.stored), self.stored.tag
        aliases = (alias for alias, hub_id in self.llm.config.models.items() if hub_id.lower() == source.lower())
        return [source, source.rpartition("/")[2], short_name(self.llm.model_id), *aliases, str(tag), tag.name]

    @property
    def resolved(self) -> Entry:
        """With which another process need not look for the model again. Other families may store it their own way."""
        family = type(self.llm)
        if family not in families.built_in():
            return attrs.evolve(self.entry, model=self.llm.model_id)
        settings = {**self.entry.settings, "family": f"{family.__module__}:{family.__name__}"}
        return attrs.evolve(self.entry, model=str(self.stored.tag), settings=settings)

    def renew(self) -> None:
        """A model that was closed for good stays so, and cannot be loaded behind the server's back."""
        settings = attrs.asdict(self.llm.settings)
        del settings["model"]
        self.llm = type(self.llm)(self.llm.model_id, **settings)


class Catalogue:
    def __init__(self, offers: Sequence[Offer]) -> None:
        self.offers, self.default = offers, offers[0]
        marked = [each for each in offers if each.entry.chat]
        self.for_chat = (marked or [each for each in offers if each.card.chat_template] or [self.default])[-1]
        if sum(each.llm.settings.tensor_parallel > 1 for each in offers) > 1:  # torch has one group of processes
            message = "Only one of a server's models can use tensor_parallel; put it in its table in a --config file."
            raise InvalidValueError(message, "tensor_parallel")
        chosen: dict[str, Offer] = {}
        for offer in offers:
            for name in (offer.name, *offer.entry.aliases):
                if chosen.setdefault(plain_name(name), offer) is not offer:
                    message = f"Two models are called {name}; give each its own `name` in a --config file."
                    raise InvalidValueError(message, "model")
        self._by_name = {plain_name(name): offer for offer in reversed(offers) for name in offer.other_names} | chosen

    def names_of(self, offer: Offer) -> list[str]:
        return [name for name, named in self._by_name.items() if named is offer]

    def knows(self, name: object) -> bool:
        return isinstance(name, str) and plain_name(name) in self._by_name

    def find(self, name: object, for_chat: bool = False) -> Offer:
        """Editors send names that mean nothing here, so an unknown one gets the default."""
        if self.knows(name):
            return self._by_name[plain_name(str(name))]
        return self.for_chat if for_chat else self.default
