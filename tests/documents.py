"""Small files of each format, written from their specifications with none of the libraries that read them."""

import io
import json
import os
import shutil
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from kvtui.corpus.datasets import load_corpus
from kvtui.corpus.text import ReadOptions

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
_FONTS = ("Helvetica", "Courier")
_OFFICE = "http://schemas.openxmlformats.org"
_LINKS = f"{_OFFICE}/officeDocument/2006/relationships"


def write(root, tree):
    for name, content in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def text_of(document):
    return "".join(document.blocks())


def read_as(folder, name, content, **options):
    """The lines of one file, named alone."""
    write(folder, {name: content})
    return "".join(load(folder / name, **options).text()).splitlines()


def load(*sources, **options):
    return load_corpus("\n".join(map(str, sources)), 100, len, Path("downloads"), options=ReadOptions(**options))


def by_character(text):
    return [*map(ord, text)], [(index, index + 1) for index in range(len(text))]


def git(folder, *arguments):
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, text=True).stdout


def drawn(text, x=72, y=700, size=12, font="F"):
    return f"BT /{font} {size} Tf {x} {y} Td ({text}) Tj ET\n"


@dataclass
class Page:
    """A PDF page as its operators. F is Helvetica, and M is Courier."""

    stream: str
    rotate: int = 0
    annotations: tuple[str, ...] = ()


PICTURE = Page("q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q\n")


def pdf(*pages, locked=False, letters=None):
    """Each page is one line of text, or a `Page`. `letters` says what some of Courier's glyphs stand for."""
    fonts = "/Font << /F 3 0 R /M 4 0 R >>"
    objects, kids, fields = ["", ""], [], []
    objects += [f"<< /Type /Font /Subtype /Type1 /BaseFont /{name} /Encoding /WinAnsiEncoding >>" for name in _FONTS]
    if letters:
        pairs = " ".join(f"<{ord(code):02x}> <{text.encode('utf-16-be').hex()}>" for code, text in letters.items())
        table = f"begincmap {len(letters)} beginbfchar {pairs} endbfchar endcmap"
        objects[3] = objects[3].replace(">>", "/ToUnicode 5 0 R >>")
        objects.append(f"<< /Length {len(table)} >>\nstream\n{table}\nendstream")
    for page in (page if isinstance(page, Page) else Page(drawn(page)) for page in pages):
        notes = [f"{len(objects) + 1 + index} 0 R" for index in range(len(page.annotations))]
        fields += [note for note, entries in zip(notes, page.annotations, strict=True) if "/Widget" in entries]
        objects += [f"<< /Type /Annot {entries} >>" for entries in page.annotations]
        objects.append(f"<< /Length {len(page.stream)} >>\nstream\n{page.stream}\nendstream")
        own = f"/Contents {len(objects)} 0 R /Rotate {page.rotate} /Annots [{' '.join(notes)}]"
        objects.append(f"<< /Type /Page /Parent 2 0 R /Resources << {fonts} >> {own} >>")
        kids.append(f"{len(objects)} 0 R")
    form = f"/AcroForm << /Fields [{' '.join(fields)}] >>" if fields else ""
    objects[0] = f"<< /Type /Catalog /Pages 2 0 R {form} >>"
    objects[1] = f"<< /Type /Pages /Kids [{' '.join(kids)}] /Count {len(pages)} /MediaBox [0 0 612 792] >>"
    body, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    lock = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >>"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {lock * locked} >>\nstartxref\n{len(body)}\n%%EOF\n"
    return f"{body}xref\n0 {len(objects) + 1}\n{table}{trailer}".encode("cp1252")


def zipped(parts):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return data.getvalue()


def epub(*chapters, locked=False):
    """The files' names run against the order of reading."""
    names = [f"part {len(chapters) - index}.xhtml" for index in range(len(chapters))]
    items = "".join(f'<item id="{name[5]}" href="../Text/{name.replace(" ", "%20")}"/>' for name in sorted(names))
    spine = "".join(f'<itemref idref="{name[5]}"/>' for name in names)
    package = f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest><spine>{spine}</spine>'
    parts = {
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="OPS/b.opf"/></rootfiles></container>',
        "OPS/b.opf": f"{package}</package>",
    }
    start = '<?xml version="1.0" encoding="utf-8"?><html xmlns="http://www.w3.org/1999/xhtml"><head><title/></head>'
    parts |= {f"Text/{n}": f"{start}<body><p>{text}</p></body></html>" for n, text in zip(names, chapters, strict=True)}
    if locked:
        parts["META-INF/encryption.xml"] = '<encryption><CipherReference URI="Text/part%201.xhtml"/></encryption>'
    return zipped(parts)


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def _links(*links):
    each = (f'<Relationship Id="r{n}" Type="{_LINKS}/{kind}" Target="{to}"/>' for n, (kind, to) in enumerate(links))
    return f'<Relationships xmlns="{_OFFICE}/package/2006/relationships">{"".join(each)}</Relationships>'


def docx(body, **others):
    """`others` are the contents of styles, numbering or footnotes."""
    spaces = f'xmlns:w="{_OFFICE}/wordprocessingml/2006/main" xmlns:m="{_OFFICE}/officeDocument/2006/math"'
    spaces += f' xmlns:v="urn:schemas-microsoft-com:vml" xmlns:r="{_LINKS}"'
    contents = {"document": f"<w:body>{body}</w:body>"} | others
    parts = {f"word/{name}.xml": f"<w:{name} {spaces}>{content}</w:{name}>" for name, content in contents.items()}
    return zipped(parts | {"word/_rels/document.xml.rels": _links(*((name, f"{name}.xml") for name in others))})


def odt(body, styles=""):
    names = {"fo": "xsl-fo-compatible", "draw": "drawing"} | {n: n for n in ("office", "text", "style", "table")}
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{full}:1.0"' for n, full in names.items())
    content = f"<office:automatic-styles>{styles}</office:automatic-styles>"
    content += f"<office:body><office:text>{body}</office:text></office:body>"
    kind = "application/vnd.oasis.opendocument.text"
    return zipped(
        {"mimetype": kind, "content.xml": f"<office:document-content {spaces}>{content}</office:document-content>"}
    )


def pptx(*slides):
    """A slide is its shapes. The files' names run against the order of showing."""
    spaces = f'xmlns:p="{_OFFICE}/presentationml/2006/main" xmlns:a="{_OFFICE}/drawingml/2006/main" xmlns:r="{_LINKS}"'
    names = [f"slides/slide{len(slides) - index}.xml" for index in range(len(slides))]
    order = "".join(f'<p:sldId id="{256 + index}" r:id="r{index}"/>' for index in range(len(slides)))
    parts = {
        "_rels/.rels": _links(("officeDocument", "ppt/presentation.xml")),
        "ppt/presentation.xml": f"<p:presentation {spaces}><p:sldIdLst>{order}</p:sldIdLst></p:presentation>",
        "ppt/_rels/presentation.xml.rels": _links(*(("slide", name) for name in names)),
    }
    for name, shapes in zip(names, slides, strict=True):
        parts[f"ppt/{name}"] = f"<p:sld {spaces}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:sld>"
    return zipped(parts)


def xlsx(**sheets):
    """A sheet is the content of its worksheet. Style 1 is a percentage, 2 a date, and 3 is struck out."""
    spaces = f'xmlns="{_OFFICE}/spreadsheetml/2006/main" xmlns:r="{_LINKS}"'
    listed = "".join(f'<sheet name="{name}" sheetId="{n + 1}" r:id="r{n}"/>' for n, name in enumerate(sheets))
    styles = '<xf/><xf numFmtId="9"/><xf numFmtId="14"/><xf fontId="1"/>'
    fonts = "<fonts><font/><font><strike/></font></fonts>"
    links = [("worksheet", f"worksheets/{number}.xml") for number in range(len(sheets))]
    parts = {
        "_rels/.rels": _links(("officeDocument", "xl/workbook.xml")),
        "xl/workbook.xml": f"<workbook {spaces}><sheets>{listed}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": _links(*links, ("styles", "styles.xml")),
        "xl/styles.xml": f"<styleSheet {spaces}>{fonts}<cellXfs>{styles}</cellXfs></styleSheet>",
    }
    for number, content in enumerate(sheets.values()):
        parts[f"xl/worksheets/{number}.xml"] = f"<worksheet {spaces}>{content}</worksheet>"
    return zipped(parts)


def with_parts(data, more):
    """`more` is given the parts, and returns those to add or replace."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    return zipped(parts | more(parts))


def with_links(data, holder, *links, **parts):
    """The part `holder` gets relationships r0, r1 and so on, each a kind and a target."""
    folder, _, name = holder.rpartition("/")
    return with_parts(data, lambda _: {f"{folder}/_rels/{name}.rels": _links(*links), **parts})


def notebook(*cells):
    """A cell is Markdown, or code and its outputs."""
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": cell.splitlines(keepends=True)}
        if isinstance(cell, str)
        else {"cell_type": "code", "metadata": {}, "execution_count": 1, "source": cell[0], "outputs": cell[1]}
        for cell in cells
    ]
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}, ensure_ascii=False)
