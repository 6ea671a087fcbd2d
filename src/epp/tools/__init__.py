"""Programs that come with the picker. The picker itself never imports them."""
