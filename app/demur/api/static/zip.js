/** @file Extracts single entries of a zip (PKWARE APPNOTE 4.3), so that opening a study does not upload it again. */

const END_SIGNATURE = 0x06054b50;
const END_BYTES = 22;
const MAX_COMMENT_BYTES = 0xffff;
const ENTRY_SIGNATURE = 0x02014b50;
const ENTRY_BYTES = 46;
const LOCAL_HEADER_BYTES = 30;
const ZIP64_MARKER = 0xffffffff;
const ENCRYPTED_FLAG = 1;
const STORED = 0;
const DEFLATED = 8;

/** @typedef {{name: string, method: number, compressedBytes: number, headerOffset: number}} ZipEntry */

/**
 * Lists the entries of the central directory.
 * @param {Blob} zip
 * @returns {Promise<ZipEntry[]>} Empty if `zip` is no zip, or if an entry needs ZIP64 offsets.
 */
export async function listZipEntries(zip) {
  const tail = await readBytes(zip.slice(-END_BYTES - MAX_COMMENT_BYTES));
  let endOffset = tail.byteLength - END_BYTES;
  while (endOffset >= 0 && tail.getUint32(endOffset, true) !== END_SIGNATURE) endOffset--;
  if (endOffset < 0) return [];
  const directoryOffset = tail.getUint32(endOffset + 16, true);
  const directory = await readBytes(zip.slice(directoryOffset, directoryOffset + tail.getUint32(endOffset + 12, true)));
  const decoder = new TextDecoder();
  const entries = [];
  let offset = 0;
  while (offset + ENTRY_BYTES <= directory.byteLength && directory.getUint32(offset, true) === ENTRY_SIGNATURE) {
    const getUint16 = (fieldOffset) => directory.getUint16(offset + fieldOffset, true);
    const nameEnd = offset + ENTRY_BYTES + getUint16(28);
    const entry = {
      name: decoder.decode(directory.buffer.slice(offset + ENTRY_BYTES, nameEnd)).replaceAll("\\", "/"),
      method: getUint16(10),
      compressedBytes: directory.getUint32(offset + 20, true),
      headerOffset: directory.getUint32(offset + 42, true),
    };
    if ([entry.compressedBytes, entry.headerOffset].includes(ZIP64_MARKER)) return [];
    if (!(getUint16(8) & ENCRYPTED_FLAG) && [STORED, DEFLATED].includes(entry.method)) entries.push(entry);
    offset = nameEnd + getUint16(30) + getUint16(32); // the extra field and the comment
  }
  return entries;
}

/**
 * @param {Blob} zip
 * @param {ZipEntry} entry
 * @returns {Promise<Blob>} The uncompressed content of `entry`.
 */
export async function extractZipEntry(zip, { method, compressedBytes, headerOffset }) {
  const header = await readBytes(zip.slice(headerOffset, headerOffset + LOCAL_HEADER_BYTES));
  const dataOffset = headerOffset + LOCAL_HEADER_BYTES + header.getUint16(26, true) + header.getUint16(28, true);
  const data = zip.slice(dataOffset, dataOffset + compressedBytes);
  if (method === STORED) return data;
  return new Response(data.stream().pipeThrough(new DecompressionStream("deflate-raw"))).blob();
}

/** @param {Blob} blob */
async function readBytes(blob) {
  return new DataView(await blob.arrayBuffer());
}
