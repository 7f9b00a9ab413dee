"""Caches from version 1 of the manifest. They have no chain, so only the server can match them to a request."""

from supervisor.core.profile import Observed
from supervisor.engines.llama.slot_files import SlotFiles
from supervisor.engines.llama.slot_table import KeptSlot
from supervisor.host.cache_dir import Saved


async def restore_without_chains(files: SlotFiles, slots: list[KeptSlot], observed: Observed) -> list[Saved]:
    """Restores as many as there is room for, and returns all that there are."""
    newest_first = [saved for saved in files.cache.manifest.saved if not saved.chain.links]
    fitting = [saved for saved in newest_first if saved.tokens < files.context and await files.is_intact(saved)]
    if len(slots) == 1:  # the older ones pass through it to the server's RAM cache
        for saved in reversed(fitting if observed.has_cache_ram else fitting[:1]):
            if slots[0].held:
                await files.slots.move_to_ram_cache()
            await files.restore(slots[0], saved, is_new_server=True, may_lack_room=False)
        return newest_first
    empty, room = list(slots), observed.shared_cells or len(slots) * files.context
    for saved in fitting:
        if empty and saved.tokens < room:
            await files.restore(empty[0], saved, is_new_server=True, may_lack_room=False)
            empty, room = empty[1:], room - saved.tokens
    return newest_first
