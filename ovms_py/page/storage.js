// What outlives a reload. A browser may forbid storage or run out of it, and the page then works without.

function store(name) {
  return {
    get(key) {
      try {
        return window[name].getItem(`ovms-py.${key}`);
      } catch {
        return null;
      }
    },
    set(key, value) {
      try {
        window[name].setItem(`ovms-py.${key}`, value);
      } catch {
        // The value lasts until the next reload.
      }
    },
  };
}

export const lasting = store("localStorage");
export const thisTab = store("sessionStorage");

/** Calls `use` with the lasting value of `key`, now and whenever another tab changes it. Gives its setter. */
export function shared(key, use) {
  let known = null;
  function catchUp() {
    const stored = lasting.get(key);
    if (stored !== null && stored !== known) use(stored);
    known = stored;
  }
  // A page that was left and is returned to has missed the events in between.
  for (const event of ["storage", "pageshow"]) addEventListener(event, catchUp);
  catchUp();
  return (value) => {
    lasting.set(key, value);
    known = lasting.get(key); // the old one, if there was no room
  };
}
