// A data file that onnxruntime-node maps into memory, which spares two copies of the weights.

import { checkDataFile, stampPlace, unreadable } from "./data-file.js";
import { localPath, nodeModule } from "./sources.js";

/**
 * Checks a data file without reading its weights. Gives its `folder` and `checkUnchanged()`, or
 * null if it is not a plain file on this machine, under the name that the graph expects.
 */
export async function mappedFile(file) {
  const given = localPath(file.source);
  if (!given) return null;
  const { open, realpath, stat } = await nodeModule("node:fs/promises");
  const { basename, dirname } = await nodeModule("node:path");
  const fail = (cause) => Promise.reject(unreadable(file, cause));
  const first = await stat(given).catch(fail);
  const path = first.isFile() && (await realpath(given).catch(fail));
  if (!path || basename(path) !== file.name) return null;

  async function bytesOfStamp() {
    const { offset, length } = stampPlace(file);
    const handle = await open(path).catch(fail);
    const reading = handle.read(new Uint8Array(length), 0, length, offset);
    return (await reading.finally(() => handle.close())).buffer;
  }

  /** A new file under its name does no harm. Writing into it, as `cp` does, reaches memory. */
  async function checkUnchanged() {
    const now = await stat(path).catch(() => null);
    if (now?.ino !== first.ino) return;
    if (now.size === first.size) {
      if (now.mtimeMs === first.mtimeMs) return;
      if (String.fromCharCode(...(await bytesOfStamp())) === file.stamp?.text) return;
    }
    throw new Error(`${file.name} was overwritten while the model was open. Load it again.`);
  }

  checkDataFile(file, first.size, await bytesOfStamp());
  return { folder: dirname(path), checkUnchanged };
}
