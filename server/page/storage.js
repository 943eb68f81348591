// ---- The tab's storage, which a browser may refuse at any time

// Gives whether the value was stored. If not, only a reload will miss it.
function remember(name, value) {
  try {
    sessionStorage.removeItem(`dflash2.${name}`); // if the new value does not fit, keep no old one
    sessionStorage.setItem(`dflash2.${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`dflash2.${name}`));
  } catch {
    return null;
  }
}

// ---- The shelf: pictures in IndexedDB, as one photo would fill the tab's storage
//
// IndexedDB outlasts the tab, and the chat must not. So each picture is encrypted with a secret of
// its own, which only its ticket in the tab's storage holds.

const SHELF_MS = 7 * 24 * 60 * 60 * 1000;
const CIPHER = { name: "AES-GCM", iv: new Uint8Array(12) }; // a secret is used only once
const tickets = new Map(); // of each picture on the shelf: { slot, secret }

const keyOf = (secret) =>
  crypto.subtle.importKey("raw", new Uint8Array(secret), CIPHER, false, ["encrypt", "decrypt"]);

// Gives the result of the request that `use` makes, once that is committed.
function onShelf(use) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("dflash2");
    opening.onupgradeneeded = () => opening.result.createObjectStore("pictures");
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("pictures", "readwrite");
      const asked = use(transaction.objectStore("pictures"));
      transaction.oncomplete = () => resolve(asked.result);
      transaction.onabort = () => reject(transaction.error);
      opening.result.close(); // which waits for the transaction
    };
  });
}

async function shelve(url) {
  const secret = [...crypto.getRandomValues(new Uint8Array(32))];
  const slot = [Date.now(), crypto.randomUUID()];
  const bytes = new TextEncoder().encode(url);
  const sealed = await crypto.subtle.encrypt(CIPHER, await keyOf(secret), bytes);
  await onShelf((shelf) => shelf.put(sealed, slot));
  tickets.set(url, { slot, secret });
}

async function unshelve(ticket) {
  const sealed = await onShelf((shelf) => shelf.get(ticket.slot));
  const bytes = await crypto.subtle.decrypt(CIPHER, await keyOf(ticket.secret), sealed);
  const url = new TextDecoder().decode(bytes);
  tickets.set(url, ticket);
  return url;
}

// By age, since a tab cannot tell which tickets the others still hold.
const sweepShelf = () =>
  onShelf((shelf) => shelf.delete(IDBKeyRange.upperBound([Date.now() - SHELF_MS])));
