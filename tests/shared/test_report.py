import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import pytest

from shared.run.plots import Map, Plot
from shared.run.report import Check, Figure, Report, Table, write_report

TEXT = "</td><script>alert(1)</script> \"' onload=x &amp; {{ 7 * 7 }} $5 \\bad_{ $6 -->"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.markup, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.markup.append((tag, [name for name, _ in attributes]))
        self.texts += [value for _, value in attributes]

    def handle_data(self, data):
        self.texts.append(data)


def page_with(text, folder):
    report = Report(
        {text: text}, [Check(text, "passed", text)], [text], links={text: text}, subject=text, commands={text: text}
    )
    report.figures.append(Figure(text, 1, text, {text: 2}, text))
    report.overview = Table(text, [text], [[text]])
    report.tables.append(Table(text, [text], [[text]]))
    report.plots.append(Plot(text, "x", "y", {}))
    entries = {name: {text: text} for name in ("settings", "inputs", "outputs", "environment")}
    write_report(folder, report, {"job": "sft", "status": "passed", **entries})
    return Page((folder / "report.html").read_text())


def test_text_stays_text_everywhere_in_the_page(tmp_path):
    plain, awkward = page_with("plain", tmp_path), page_with(TEXT, tmp_path)
    assert awkward.markup == plain.markup
    assert " ".join(awkward.texts).count(TEXT) == " ".join(plain.texts).count("plain") > 30


@pytest.mark.parametrize("plot", [Plot("", TEXT, "y", {TEXT: [(0, 1), (1, 2)]}), Map("", TEXT, "y", [[0, 1]])])
@pytest.mark.plots
def test_a_label_with_dollar_signs_is_drawn_as_it_is(plot):
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # letters in place of their outlines
        image = ElementTree.fromstring(base64.b64decode(plot.data_uri().partition(",")[2]))
    assert TEXT in image.itertext()
