"""From a cell to what buildx needs: a checked lock, a plan, the files of its context, and its options."""

from collections.abc import Sequence
from dataclasses import replace

from imgprobe import arch
from imgprobe.arch import ArchSet
from imgprobe.errors import BadInput
from imgprobe.report.grouping import abridged
from imgtool import layers
from imgtool.access import logins
from imgtool.build import Build, BuildOptions, Placed, Planned, reuse
from imgtool.check import base_image, check, pinning
from imgtool.config import matrix, references, waivers
from imgtool.console import note
from imgtool.context import Item, project_files, step_files
from imgtool.engine.bakefile import Caches, Options
from imgtool.plan import Plan
from imgtool.plan.inputs import Resolved
from imgtool.plan.make import make_plan
from imgtool.project import Project, build_hints, declarations
from imgtool.project.cells import Cell
from imgtool.project.resolve import resolve
from imgtool.render import render


def checked_builds(cells: Sequence[Cell]) -> list[Build]:
    """Start a record for each platform of each cell, with the findings about its lock."""
    builds = []
    for cell in cells:
        for platform in cell.platforms:
            resolved = resolve(cell.project, platform)
            found = [*cell.project.left_to_do("warn"), *check(cell.project.config, cell.arch.gpus, resolved)]
            builds.append(Build(cell, resolved, waivers.apply(found, cell.project.config.waive)))
    if name := matrix.repeated([build.name for build in builds]):
        raise BadInput(f"{name} names both a cell, and one platform of another.", "Rename that cell.")
    return builds


def plan_build(build: Placed, options: BuildOptions) -> Planned:
    cell = build.cell
    plan, files, absent = context_of(
        cell.project, cell.arch, build.resolved, build.platform not in build.builder.native
    )
    if absent:
        raise BadInput(
            f"These local packages have no pyproject.toml or setup.py: {abridged(absent, 8)}.",
            "Run `git submodule update --init --recursive`, and see that .dockerignore does not hide them.",
        )
    if options.push and not build.keeps_manifests:
        note("The engine does not use the containerd image store, so it will push gzip, and no provenance.")
    how = replace(
        bake_options(build, plan, options.network, options.caches),
        pull=options.pull,
        no_cache=options.no_cache,
        # Provenance contains the time, so with it no two builds have the same digest.
        provenance=options.push and build.keeps_manifests,
        repository=references.repository(cell.tag) if options.push and not build.builder.in_engine else None,
    )
    planned = Planned(**vars(build), plan=plan, files=files, bake_options=how, caches=options.caches)
    return _rendered_again(planned, options) if options.jobs or options.wheels else planned


def _rendered_again(build: Planned, options: BuildOptions) -> Planned:
    """Which wheels match is known only once the context's files are."""
    builds, files = list(build.plan.builds), dict(build.files)
    if options.wheels:
        from imgtool.layers import wheel_folder

        folder = wheel_folder.read(options.wheels)
        for index, (each, inputs) in enumerate(reuse.compile_inputs(build, options.pull)):
            name = each.package.name
            if wheel := folder.usable(name, inputs):
                files.update({f"prebuilt/{each.name}/{file}": item for file, item in folder.context_files(wheel)})
                builds[index] = replace(each, prebuilt=True)
                note(f"{name} is taken from {options.wheels}, and is not compiled.")
            elif changes := folder.mismatch(name, inputs):
                note(f"The wheel of {name} in {folder.path} is not used: {', '.join(changes)}.")
    plan = replace(build.plan, builds=tuple(builds), jobs=options.jobs)
    files["Dockerfile"] = render(plan, project_files.templates(build.cell.project))["Dockerfile"]
    return replace(build, plan=plan, files=files)


def bake_options(build: Build, plan: Plan, network: str | None, caches: Caches) -> Options:
    project, config = build.cell.project, build.cell.project.config
    return Options(
        config.compression,
        network,
        project.access.ca_bundle,
        project.access.netrc(plan.addresses),
        logins.secret_sources(project.folder, config),
        config.ssh,
        build.platform,
        cache_from=caches.sources(build.cache_key),
        cache_to=caches.destinations(build.cache_key),
    )


def context_of(
    project: Project, wanted: ArchSet, resolved: Resolved, cross: bool
) -> tuple[Plan, dict[str, Item], list[str]]:
    """Return the plan, the files of its context, and the local packages that have nothing to build from."""

    files = project_files.ProjectFiles(project)
    plan = make_plan(project.config, wanted, build_hints.inputs(project, resolved, files.of_package), layers.cut, cross)
    waived = {waiver.id for waiver in project.config.waive}
    of_base = {line for each in resolved.resolutions.values() for line in each.base_requirements}
    declared = declarations.of_project(project, resolved)
    # GPUs that their architectures stand for anyway are left out, so that images for other targets share this layer.
    systems = project.config.systems if project.config.systems != arch.systems(str(wanted)) else ()
    plan = replace(
        plan,
        declarations=replace(declared, systems=systems, sources=(plan.workdir,) if plan.workdir else ()),
        base_torch=() if base_image.ID in waived else resolved.base_torch,
        base_requirements=() if pinning.ID in waived else tuple(sorted(of_base)),
    )
    own = project_files.without_index_logins({**step_files.of_plan(project, files, plan), **files.files(plan)}, project)
    for left_out in files.about_left_out():
        note(left_out)
    return plan, {**render(plan, project_files.templates(project)), **own}, files.absent(plan)
