import { isUtf8 } from "node:buffer";

/** Text as people save it: a byte-order mark and CRLF make no difference. */
export function decodeText(bytes: Uint8Array): string {
  const text = isUtf8(bytes) && !bytes.includes(0) ? new TextDecoder().decode(bytes) : undefined;
  if (text === undefined) throw new Error("it is not text in UTF-8; convert it to that encoding");
  return text.replaceAll("\r\n", "\n");
}
