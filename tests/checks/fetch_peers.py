"""Unpacks some packages' Python files, and llama.cpp: fetch_peers.py FOLDER NAME==VERSION ...

pip would build a source package just to download it, so this asks the package index itself.
"""

import os
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path
from tempfile import TemporaryFile
from urllib.parse import urljoin
from urllib.request import urlopen

INDEX = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/")
WANTED = re.compile(r"\.py$|/vendor/llama\.cpp/")


def fetch(folder, name, version):
    with urlopen(f"{INDEX}/{name}/") as page:
        links = re.findall(r'href="([^"#]+)', page.read().decode())
    # vLLM's source package has no more Python than its wheel, and the others' wheels are compiled.
    ending = r"-.*x86_64\.whl" if name == "vllm" else r"\.tar\.gz"
    stem = f"{name.replace('-', '_')}-{version}"
    link = next(each for each in links if re.search(f"{stem}{ending}$", each))
    with urlopen(urljoin(f"{INDEX}/{name}/", link)) as remote, TemporaryFile() as file:
        shutil.copyfileobj(remote, file)
        file.seek(0)
        if link.endswith(".whl"):
            wheel = zipfile.ZipFile(file)
            wheel.extractall(folder / name, [n for n in wheel.namelist() if n.endswith(".py")])
        else:
            with tarfile.open(fileobj=file) as archive:
                members = [each for each in archive if WANTED.search(each.name)]
                archive.extractall(folder, members, filter="data")


for requirement in sys.argv[2:]:
    if not (done := Path(sys.argv[1], f"{requirement}.done")).exists():
        fetch(done.parent, *requirement.split("=="))
        done.touch()
