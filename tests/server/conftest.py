from tests.serving.conftest import redis_server, shop, shop_export

__all__ = ["redis_server", "shop", "shop_export"]
