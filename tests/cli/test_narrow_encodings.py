import io
import sys

from fewbits.cli.main import main


def test_output_survives_a_code_page_that_lacks_its_characters(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert main(["convert", str(tiny_folder), "--to", "float", "-o", str(tmp_path / "模型")]) == 0
    sys.stdout.flush()
    assert rb"\u6a21" in written.getvalue()
