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
