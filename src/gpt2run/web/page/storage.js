// What the browser keeps between visits. The API key is never among it.

const PREFIX = `gpt2run ${location.pathname} `;

/** `area` is "localStorage", which all tabs share, or "sessionStorage", which is this tab's. */
export function recall(name, area = "localStorage") {
  try {
    return JSON.parse(window[area].getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** False if storage is full or switched off. */
export function keep(name, value, area = "localStorage") {
  try {
    window[area].setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function forget(name, area = "localStorage") {
  try {
    window[area].removeItem(PREFIX + name);
  } catch {
    // Storage is switched off, so it holds nothing.
  }
}

export function keptNames(start) {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX + start));
    return keys.map((key) => key.slice(PREFIX.length));
  } catch {
    return [];
  }
}
