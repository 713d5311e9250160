"""Builds the Dockerfile with each layer of wheels packed once, outside BuildKit, which would write it three times.

A stage that only piles wheels on its parent is replaced by a ready image: the parent's layers and the packed ones. So a
build takes turns between baking such parents and loading such piles, and then bakes the rest. Each ready image is named
for all that goes into it, so after an edit of the project only the last bake is left.
"""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from imgprobe.errors import ToolError
from imgtool import store
from imgtool.engine.bakefile import BakeTarget
from imgtool.engine.buildlog import STAGE_MARK
from imgtool.engine.daemon import Daemon
from imgtool.layers import Baked, Order, StepFailed, Workshop, digests, ready, shared, with_options
from imgtool.layers.ready import Blob, Contents, Ready, ReadyImages
from imgtool.layers.supply import Supply, as_failed_step, own_inputs
from imgtool.plan import Layer, Pile, labels
from imgtool.render import stages

_TOOLS = "tools"


@dataclass(frozen=True)
class Packed:
    daemon: Daemon
    # A wheel is held compressed, and unpacked to about twice that.
    peak_disk = 3.5

    def spared_disk(self, daemon: Daemon, begun: int) -> float:
        blobs = {blob for image in ReadyImages(daemon).all() for blob in image.contents.blobs}
        return 3 * min(begun, sum(blob.size for blob in blobs))

    def make(self, orders: Sequence[Order], workshop: Workshop) -> dict[str, Baked]:
        images = ReadyImages(self.daemon)
        with contextlib.closing(Supply(self.daemon, workshop, orders[0].plan.jobs)) as supply:
            going = [_Assembly(order, images, supply, workshop) for order in orders]
            while any(each.due for each in going):
                going = [each for each in going if each.load_what_is_due()]
                going = _bake_parents(going, images, workshop)
        baked = workshop.bake([each.last_target() for each in going])
        images.expire()
        return {each.name: each.finish(baked[each.name]) for each in going if each.name in baked}


def _bake_parents(going: Sequence["_Assembly"], images: ReadyImages, workshop: Workshop) -> list["_Assembly"]:
    """Return those that have not failed."""
    targets = {each: [each.target_for(stage) for stage in each.to_bake] for each in going}
    every = [target for own in targets.values() for target in own]
    try:
        baked = workshop.bake(every)
        going = [each for each in going if all(target.name in baked for target in targets[each])]
        return [each for each in going if all(each.adopt(target, baked[target.name]) for target in targets[each])]
    finally:
        for target in every:
            images.remove(target.options.tags[0])


class _Assembly:
    """One image on its way."""

    def __init__(self, order: Order, images: ReadyImages, supply: Supply, workshop: Workshop) -> None:
        self._order, self._images, self._supply, self._workshop = order, images, supply, workshop
        self.name, self._options = order.name, order.target.options
        self._stages = stages.parse((order.target.context / "Dockerfile").read_text("utf-8"))
        needed = stages.reached(self._stages, list(self._stages)[-1])
        self._piles = {pile.name: pile for pile in order.plan.piles if pile.name in needed}
        parents = [_TOOLS, *(pile.parent for pile in self._piles.values())] if self._piles else []
        self._wanted = list(dict.fromkeys([*parents, *self._piles]))
        self._below = {name: set(stages.reached(self._stages, name)) - {name} for name in self._wanted}
        self._ready: dict[str, Ready] = {}
        self._blobs: dict[str, Future[Blob]] = {}
        self._ran: set[str] = set()
        if self._options.pull:
            # BuildKit would ask a registry for the ready images too.
            for base in order.plan.bases:
                for platform in dict.fromkeys((order.builder_platform, order.plan.platform)):
                    order.registry.pull(base, platform)
        self._bases = order.base_ids()

    @property
    def due(self) -> list[str]:
        """These stages lack an image, and nothing below them does."""
        lacking = [name for name in self._wanted if name not in self._ready]
        return [name for name in lacking if self._below[name].isdisjoint(lacking)]

    @property
    def to_bake(self) -> list[str]:
        """Wheels are installed in `tools`, so the other stages can be baked while that goes on."""
        return [_TOOLS] if _TOOLS in self.due and self._installs_meanwhile else self.due

    def load_what_is_due(self) -> bool:
        """Go on until only BuildKit can. Return False if the image has failed."""
        try:
            while any(self._load(name) for name in self.due):
                pass
            if self.due and _TOOLS in self._ready and self._installs_meanwhile:
                # BuildKit is about to run, and leaves time for the layers above.
                self._request()
        except StepFailed as error:
            self._workshop.fail(self.name, error)
            return False
        return True

    @property
    def _must_bake(self) -> bool:
        return bool(self._options.no_cache or self._options.cache_to) or None in self._bases

    @property
    def _installs_meanwhile(self) -> bool:
        """Whether a cache's pile will do is known only once its parent has been baked."""
        return not self._must_bake and not self._in_caches

    def _load(self, stage: str) -> bool:
        pile, name = self._piles.get(stage), self._name_of(stage)
        if not (self._options.no_cache if pile else self._must_bake) and (found := self._images.find(name)):
            self._images.use(name)
            self._ready[stage] = found
        elif pile:
            with self._workshop.waiting():
                self._ready[stage] = self._pull(name) or self._pile_up(name, pile)
        return stage in self._ready

    @functools.cached_property
    def _in_caches(self) -> dict[str, str]:
        return {} if self._options.no_cache else shared.ready_images(self._order)

    def _pull(self, name: str) -> Ready | None:
        if not (reference := self._in_caches.get(name)):
            return None
        with self._workshop.step("wheels", "pulling layers of wheels from the cache") as on_line, as_failed_step():
            try:
                self._order.registry.pull(reference, self._order.plan.platform)
            except ToolError as error:
                on_line(f"They cannot be pulled together, so each is taken by itself. {error}")
                return None
            return self._images.rename(reference, name)

    def _name_of(self, stage: str) -> str:
        inputs: list[object]
        if pile := self._piles.get(stage):
            layers = [(own_inputs(self._order, layer), self._history(layer)) for layer in pile.layers]
            inputs = [self._ready[pile.parent].id, self._ready[_TOOLS].id, layers]
        else:
            ends = self._stand_ins(stage)
            built = [self._stages[x] for x in stages.reached(self._stages, stage, ends) if x not in ends]
            read = digests.in_context(self._order.target.context, {x for each in built for x in each.context_paths})
            below = {name: self._ready[name].id for name in ends}
            platforms = [self._order.builder_platform.docker, self._order.plan.platform.docker]
            inputs = [[each.lines for each in built], read, below, self._bases, platforms, self._options.layer_format]
        return ready.name_of("wheels" if pile else stage, store.digest(inputs))

    def _history(self, layer: Layer) -> str:
        return f"COPY {self._order.plan.layer_folders[layer.name]} /"

    def _stand_ins(self, stage: str) -> dict[str, str]:
        """`tools` for another CPU than the image's is left to BuildKit, which takes a stand-in for the image's."""
        usable = [name for name in self._ready if name != stage and not (name == _TOOLS and self._order.plan.cross)]
        return {x: self._ready[x].name for x in stages.reached(self._stages, stage, usable) if x in usable}

    def _request(self) -> None:
        if not self._blobs:
            layers = dict.fromkeys(layer for pile in self._piles.values() for layer in pile.layers)
            self._blobs = self._supply.request(self._order, self._ready[_TOOLS], layers)

    def _pile_up(self, name: str, pile: Pile) -> Ready:
        """Load the layers as they come, so that Docker unpacks some while others are installed."""
        self._request()
        contents, left, made_again = self._ready[pile.parent].contents, list(pile.layers), set()
        # Each part has a name of its own, or Docker would drop its unpacked layers while it loads the next part.
        unfinished = f"{name}-unfinished-"
        while True:
            count = next((at for at, x in enumerate(left) if at and not self._blobs[x.name].done()), len(left))
            batch = {layer: self._blobs[layer.name].result() for layer in left[:count]}
            try:
                loaded = self._add(f"{unfinished}{len(left) - count}" if left[count:] else name, contents, batch)
            except StepFailed as error:
                damaged = [x for x, blob in batch.items() if blob.diff_id in str(error) and x not in made_again]
                if not damaged or "no space left" in str(error):
                    raise
                made_again.add(damaged[0])
                self._blobs[damaged[0].name] = self._supply.replace(self._order, damaged[0], batch[damaged[0]])
                continue
            self._ran.update(layer.name for layer, blob in batch.items() if blob.inputs in self._supply.packed)
            contents, left = loaded.contents, left[count:]
            if not left:
                self._images.remove_all(unfinished)
                self._supply.release(contents.blobs)
                return loaded

    def _add(self, name: str, contents: Contents, batch: dict[Layer, Blob]) -> Ready:
        for layer, blob in batch.items():
            contents = contents.with_layer(blob, str(self._options.compression), self._history(layer))
        title = f"unpacking {len(batch)} of the layers of wheels"
        with self._workshop.step("wheels", title), as_failed_step():
            return self._images.put(name, contents)

    def target_for(self, stage: str) -> BakeTarget:
        platform = self._order.builder_platform if stage == _TOOLS else self._options.platform
        options = {"stage": stage, "tags": [ready.name_of("baked")], "platform": platform, "provenance": False}
        target = with_options(self._target(stage), folder=None, **options, **shared.for_stage(self._order, stage))
        return replace(target, name=f"{self.name}{STAGE_MARK}{stage}")

    def _target(self, stage: str) -> BakeTarget:
        return with_options(self._order.target, stand_ins=self._stand_ins(stage), pull=False)

    def adopt(self, target: BakeTarget, baked: Baked) -> bool:
        """Give a stage that was baked its record and its name. Return False if the image has failed."""
        stage = str(target.options.stage)
        self._ran.update(baked.stages_that_ran)
        try:
            with self._workshop.step(stage, "keeping its image"), as_failed_step():
                contents = self._images.contents_of(baked.metadata["containerimage.descriptor"])
                self._ready[stage] = self._images.put(self._name_of(stage), contents)
        except StepFailed as error:
            self._workshop.fail(self.name, error)
        return stage in self._ready

    def last_target(self) -> BakeTarget:
        target = self._target(list(self._stages)[-1])
        if self._options.provenance and (base := self._bases[0]):
            # The provenance names only the ready image that the last bake starts from.
            return with_options(target, labels={labels.BASE_DIGEST: base})
        return target

    def finish(self, baked: Baked) -> Baked:
        try:
            shared.write(self._order, {stage: self._ready[stage] for stage in self._piles})
        except (OSError, ToolError) as error:
            self._workshop.warn_of_cache(self.name, str(error))
        return Baked(baked.metadata, {*self._ran, *baked.stages_that_ran})
