import base64

import pytest

from tests.documents import load, read_as, write

HTML = base64.b64encode("<p>10<sup>5</sup> 瑠璃</p>".encode("gbk")).decode()
MAIL = f"""Received: by a relay
Subject: =?utf-8?Q?Caf=C3=A9?=
 fees
From: Harbour Office <office@example.invalid>
Content-Type: multipart/mixed; boundary=a

--a
Content-Type: multipart/alternative; boundary=b

--b
Content-Type: text/plain

105
--b
Content-Type: text/html; charset=gb2312
Content-Transfer-Encoding: base64

{HTML}
--b--
--a
Content-Type: message/rfc822

Subject: Earlier
Content-Type: text/plain; charset=iso-8859-1
Content-Transfer-Encoding: quoted-printable

5 =80 a we=
ek
--a
Content-Type: application/pdf
Content-Disposition: attachment; filename="bill.pdf"
Content-Transfer-Encoding: base64

JVBERi0=
--a--
"""


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-le"])
def test_an_email_is_its_headers_and_the_body_that_is_shown(tmp_path, encoding):
    assert read_as(tmp_path, "a.eml", MAIL.encode(encoding)) == [
        *("From: Harbour Office <office@example.invalid>", "Subject: Café fees", "", "10^5 瑠璃", ""),
        *("Subject: Earlier", "", "5 € a week"),
    ]


def test_attachments_are_listed(tmp_path):
    write(tmp_path, {"a.eml": MAIL})
    assert load(tmp_path).skipped == {"a.eml:bill.pdf": "an attachment"}
