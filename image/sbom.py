#!/usr/bin/env python3
"""Prints an image's contents as CycloneDX: sbom.py VERSION BINARY VENDOR_FOLDER MANIFEST..."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

Component = dict[str, object]


def library(name: str, version: str, purl: str) -> Component:
    return {"type": "library", "name": name, "version": version, "purl": purl}


def file(name: str, path: Path) -> Component:
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return {"type": "file", "name": name, "hashes": [{"alg": "SHA-256", "content": digest}]}


def debian_packages(manifests: tuple[str, ...]) -> list[Component]:
    packages = {
        (package["name"], package["version"], package["architecture"])
        for manifest in manifests
        for package in json.loads(Path(manifest).read_text())["packages"]
    }
    return [
        library(name, version, f"pkg:deb/debian/{quote(name)}@{quote(version)}?arch={architecture}")
        for name, version, architecture in sorted(packages)
    ]


def crates() -> list[Component]:
    command = "cargo tree --locked --package kesbox --edges normal --prefix none --format {p}"
    tree = subprocess.check_output(command.split(), cwd=Path(__file__).parent, text=True)
    found = {(name, version[1:]) for name, version, *_ in map(str.split, tree.splitlines())}
    return [library(name, version, f"pkg:cargo/{name}@{quote(version)}") for name, version in sorted(found)]


def vendor_files(folder: str) -> list[Component]:
    paths = sorted(Path(folder).rglob("*")) if folder else []
    return [file(f"/{path.relative_to(folder)}", path) for path in paths if path.is_file() and not path.is_symlink()]


def main(version: str, binary: str, vendor: str, *manifests: str) -> None:
    components = [file("/usr/bin/kesbox", Path(binary)), *vendor_files(vendor), *crates(), *debian_packages(manifests)]
    sbom = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "metadata": {"component": {"type": "operating-system", "name": "kesbox", "version": version}},
        "components": components,
    }
    print(json.dumps(sbom, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
