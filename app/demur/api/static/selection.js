/** @file The files that the user selected: listing dropped directories, and finding the file of a result. */

import { extractZipEntry, listZipEntries } from "./zip.js";

/** @typedef {{file: Blob, path: string}} Upload A file, and the name that it is sent under. */

/**
 * Lists the files of a drop, recursively.
 * @param {(File | FileSystemEntry)[]} entries
 * @returns {Promise<Upload[]>}
 */
export async function listDroppedFiles(entries) {
  const uploadLists = await Promise.all(
    entries.map(async (entry) => {
      if (entry instanceof File) return [{ file: entry, path: entry.name }];
      if (entry.isFile) return [{ file: await new Promise(entry.file.bind(entry)), path: entry.fullPath.slice(1) }];
      // readEntries returns a directory in batches, and an empty batch at the end.
      const reader = entry.createReader();
      const children = [];
      while (true) {
        const batch = await new Promise(reader.readEntries.bind(reader));
        if (!batch.length) break;
        children.push(...batch);
      }
      return listDroppedFiles(children);
    }),
  );
  return uploadLists.flat();
}

/**
 * Returns the files that may be, or may contain, the file that a result names.
 *
 * This only reduces the upload. Names are not unique, so the service selects among the candidates by SHA-256. If no
 * name matches, as when the service decodes a name differently, every file at that level is a candidate.
 * @param {Upload[]} uploads
 * @param {string} name As in a result's `files`, where a zip is a directory.
 * @returns {Promise<Upload[]>}
 */
export async function findCandidateFiles(uploads, name) {
  const isOnPath = (path) => `${name}/`.startsWith(`${path}/`);
  const matches = uploads.filter(({ path }) => isOnPath(path));
  if (!matches.length) return uploads;
  const candidates = [];
  for (const upload of matches) {
    const entries = upload.path === name ? [] : await listZipEntries(upload.file);
    const members = [];
    for (const entry of entries) {
      const path = `${upload.path}/${entry.name}`;
      if (isOnPath(path)) members.push({ file: await extractZipEntry(upload.file, entry), path });
    }
    candidates.push(...(members.length ? await findCandidateFiles(members, name) : [upload]));
  }
  return candidates;
}
