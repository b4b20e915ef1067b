"""A PDF's pages: their characters, lines and form values from PDFium, which `layout` then reads."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, pairwise, starmap
from typing import Any, BinaryIO, NamedTuple

import pypdfium2
from pypdfium2 import PdfMatrix, raw

from kvtui.corpus.formats.glyphs import Glyph
from kvtui.corpus.formats.grids import Box
from kvtui.corpus.formats.hyphens import Hyphens
from kvtui.corpus.formats.layout import page_text
from kvtui.corpus.reading import Item, Omitted, Remark, Unreadable, needs_password

_KINDS = raw.FPDF_PAGEOBJ_PATH, raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_TEXT
_LONGEST_STAMP = 200  # characters
_THICKEST_RULE = 3  # points
_MOST_RULES = 5000  # a page with more is a drawing


class _Page(NamedTuple):
    text: str
    is_picture: bool  # with no more text than a stamp or a caption


def read(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    try:
        document = pypdfium2.PdfDocument(file)
    except pypdfium2.PdfiumError as error:
        raise needs_password() if error.err_code == raw.FPDF_ERR_PASSWORD else error from None
    with closing(document):
        document.init_forms()
        for index in range(document.count_attachments()):
            yield Omitted(document.get_attachment(index).get_name(), "an attachment")
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            yield Remark("The XFA form in {} cannot be read. Print it to a new PDF.")
        hyphens = Hyphens()
        for number, (text, is_picture) in enumerate(_unless_scanned(map(_page, document)), 1):
            if is_picture:
                why = "a scanned page, but for a stamp or caption" if text else "a page that is only a picture"
                yield Omitted(number, why)
            yield hyphens.resolved(text)


def _unless_scanned(pages: Iterator[_Page]) -> Iterator[_Page]:
    """A file of pictures that have no text, or all the same stamp, is refused."""
    leading: list[_Page] = []
    stamps: set[str] = set()
    for page in pages:
        leading.append(page)
        stamps |= {re.sub(r"\d+", "", page.text)} if page.text else set()
        if (page.text and not page.is_picture) or len(stamps) > 1:
            return chain(leading, pages)
    if any(page.is_picture for page in leading) and sum(bool(page.text) for page in leading) != 1:
        but = " but a stamp" if stamps else ""
        advice = f"is a scanned PDF with no text{but}: its pages are pictures. Run OCR on it first, such as ocrmypdf."
        raise Unreadable(f"scanned, with no text{but}", advice)
    return iter(leading)


def _page(page: Any) -> _Page:
    with closing(page):
        turn, found = _upright(page)
        objects = list(_objects(page, None, turn))
        paths, images, texts = ([each for each in objects if each[0].type == kind] for kind in _KINDS)
        rules = [rule for path in paths for rule in _rules(*path)] if len(paths) <= _MOST_RULES else []
        fields, strikes = _annotations(page, page.formenv, turn)
        text = page_text(_glyphs(found, turn, dict(_clipped(texts))), fields, [*rules[:_MOST_RULES], *strikes])
        if not text.strip():
            return _Page("", bool(images or paths))
        covered = sum((box.right - box.left) * (box.top - box.bottom) for box in starmap(_bounds, images))
        is_stamp = covered > math.prod(page.get_size()) / 2 and len(text) <= _LONGEST_STAMP
        modes = (raw.FPDFTextObj_GetTextRenderMode(each) for each, _ in texts)
        return _Page(text, is_stamp and raw.FPDF_TEXTRENDERMODE_INVISIBLE not in modes)  # as OCR adds its text


def _upright(page: Any) -> tuple[PdfMatrix, Any]:
    """PDFium orders text as the page is turned, so it is first turned to where most of its text is upright."""
    count = (found := page.get_textpage()).count_chars()
    some = [index for index in range(0, count, count // 50 + 1) if not raw.FPDFText_IsGenerated(found, index)]
    angles = Counter(round(raw.FPDFText_GetCharAngle(found, index) * 2 / math.pi) % 4 for index in some)
    degrees = -90 * angles.most_common(1)[0][0] % 360 if angles else page.get_rotation()
    if degrees != page.get_rotation():
        page.set_rotation(degrees)
        found = page.get_textpage()
    return PdfMatrix().rotate(degrees), found


def _glyphs(found: Any, turn: PdfMatrix, edges: dict[bytes, float]) -> list[Glyph]:
    text, count, handle = found.get_text_range(), found.count_chars(), found.raw
    if len(text) != count:  # it leaves some characters out, and joins surrogates
        text = "".join(chr(raw.FPDFText_GetUnicode(handle, index)) for index in range(count)).replace("\x02", "\ufffe")
    x, y, box, is_turned = ctypes.c_double(), ctypes.c_double(), raw.FS_RECTF(), turn != PdfMatrix()
    glyphs = []
    for match in re.finditer(r"(\s*)(\S)", text.rstrip()):
        raw.FPDFText_GetCharOrigin(handle, match.start(2), x, y)
        raw.FPDFText_GetLooseCharBox(handle, match.start(2), box)
        left, bottom, right, top, base = box.left, box.bottom, box.right, box.top, y.value
        if is_turned:
            (left, bottom, right, top), base = turn.on_rect(left, bottom, right, top), turn.on_point(x.value, base)[1]
        glyph = Glyph(match[1], match[2], left, right, base, top - bottom)
        edge = edges.get(bytes(raw.FPDFText_GetTextObject(handle, match.start(2)))) if edges else None
        glyphs.append(glyph if edge is None else glyph.short_of(edge))
    return glyphs


def _clipped(texts: list[tuple[Any, PdfMatrix]]) -> Iterator[tuple[bytes, float]]:
    """The address of each text object that is cut off on its right, and where."""
    for each, matrix in texts:
        clip, edge = raw.FPDFPageObj_GetClipPath(each), math.inf
        for path in range(raw.FPDFClipPath_CountPaths(clip) if clip else 0):
            if 0 < (count := raw.FPDFClipPath_CountPathSegments(clip, path)) <= 5:  # a rectangle
                corners = (raw.FPDFClipPath_GetPathSegment(clip, path, index) for index in range(count))
                edge = min(edge, max(_point(corner, matrix)[0] for corner in corners))
        if edge < math.inf and _bounds(each, matrix).right > edge + 1:
            yield bytes(each.raw), edge


def _point(segment: Any, matrix: PdfMatrix) -> tuple[float, float, int]:
    raw.FPDFPathSegment_GetPoint(segment, x := ctypes.c_float(), y := ctypes.c_float())
    return *matrix.on_point(x.value, y.value), raw.FPDFPathSegment_GetType(segment)


def _objects(page: Any, form: Any, matrix: PdfMatrix) -> Iterator[tuple[Any, PdfMatrix]]:
    """Each with the matrix of what holds it."""
    for each in page.get_objects(max_depth=1, form=form):
        is_form = each.type == raw.FPDF_PAGEOBJ_FORM
        yield from _objects(page, each, each.get_matrix().multiply(matrix)) if is_form else [(each, matrix)]


def _bounds(each: Any, matrix: PdfMatrix) -> Box:
    return Box(*matrix.on_rect(*each.get_bounds()))


def _rules(path: Any, outer: PdfMatrix) -> Iterator[Box]:
    """The level and upright lines of a path: those that are stroked, or the whole of it if it is a thin bar."""
    box, fill, stroked = _bounds(path, outer), ctypes.c_int(), ctypes.c_int()
    if min(box.right - box.left, box.top - box.bottom) <= _THICKEST_RULE:
        x, y = (box.left + box.right) / 2, (box.bottom + box.top) / 2
        is_level = box.right - box.left > box.top - box.bottom
        yield Box(box.left, y, box.right, y) if is_level else Box(x, box.bottom, x, box.top)
        return
    raw.FPDFPath_GetDrawMode(path, fill, stroked)
    matrix, count = path.get_matrix().multiply(outer), min(raw.FPDFPath_CountSegments(path), _MOST_RULES)
    points = [_point(raw.FPDFPath_GetPathSegment(path, index), matrix) for index in range(count * bool(stroked))]
    for (x, y, _), (to_x, to_y, kind) in pairwise(points):
        if kind == raw.FPDF_SEGMENT_LINETO and abs(y - to_y) < 0.5:
            yield Box(min(x, to_x), y, max(x, to_x), y)
        elif kind == raw.FPDF_SEGMENT_LINETO and abs(x - to_x) < 0.5:
            yield Box(x, min(y, to_y), x, max(y, to_y))


def _annotations(page: Any, form: Any, turn: PdfMatrix) -> tuple[list[tuple[Box, str]], list[Box]]:
    """What form fields and text boxes show, and the lines that strike text out."""
    fields, strikes = [], []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note, rect, quad = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF(), raw.FS_QUADPOINTSF()
        is_hidden = raw.FPDFAnnot_GetFlags(note) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
        if (kind := 0 if is_hidden else raw.FPDFAnnot_GetSubtype(note)) == raw.FPDF_ANNOT_STRIKEOUT:
            for part in range(raw.FPDFAnnot_CountAttachmentPoints(note)):
                raw.FPDFAnnot_GetAttachmentPoints(note, part, quad)
                left, bottom, right, top = turn.on_rect(quad.x3, quad.y3, quad.x2, quad.y2)
                strikes.append(Box(left, (bottom + top) / 2, right, (bottom + top) / 2))
        elif text := " ".join(_shown(note, kind, form).split()):
            raw.FPDFAnnot_GetRect(note, rect)
            fields.append((Box(*turn.on_rect(rect.left, rect.bottom, rect.right, rect.top)), text))
        raw.FPDFPage_CloseAnnot(note)
    return fields, strikes


def _shown(note: Any, kind: int, form: Any) -> str:
    if kind == raw.FPDF_ANNOT_FREETEXT:
        return _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
    if kind != raw.FPDF_ANNOT_WIDGET:
        return ""
    field = raw.FPDFAnnot_GetFormFieldType(form, note) if form else -1
    if field < 0:  # the file lists no form, but a viewer shows the value all the same
        return _string(raw.FPDFAnnot_GetStringValue, note, b"V")
    if field in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return "[x]" if raw.FPDFAnnot_IsChecked(form, note) else "[ ]"
    if raw.FPDFAnnot_GetFormFieldFlags(form, note) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    options = range(raw.FPDFAnnot_GetOptionCount(form, note))
    chosen = [option for option in options if raw.FPDFAnnot_IsOptionSelected(form, note, option)]
    labels = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, note, option) for option in chosen)
    return labels or _string(raw.FPDFAnnot_GetFormFieldValue, form, note)


def _string(function: Any, *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(size := function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")
